// Stands between rankops and MPI, through MPI's profiling interface. main.cpp calls these.
#pragma once

#include <functional>

namespace rankops::test {

/// Sees each send before it starts, and may change its count of bytes.
inline std::function<void(const void* data, int& bytes)> before_send;

/// Sees each receive before it starts.
inline std::function<void(int bytes)> before_receive;

}  // namespace rankops::test
