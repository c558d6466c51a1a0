// The element types of safetensors that C++ has too.
#pragma once

#include <bit>
#include <string_view>

#include "rankops/comm/agreement.hpp"

namespace rankops::detail {

static_assert(std::endian::native == std::endian::little, "checkpoints are little-endian");

struct Dtype {
  std::string_view name;
  ElementCode::Kind kind = ElementCode::Kind::other;
  Index bytes = 0;  // 0 for a type that is not stored
};

inline constexpr Dtype dtypes[] = {
    {"BOOL", ElementCode::Kind::boolean, 1},     {"U8", ElementCode::Kind::unsigned_int, 1},
    {"U16", ElementCode::Kind::unsigned_int, 2}, {"U32", ElementCode::Kind::unsigned_int, 4},
    {"U64", ElementCode::Kind::unsigned_int, 8}, {"I8", ElementCode::Kind::signed_int, 1},
    {"I16", ElementCode::Kind::signed_int, 2},   {"I32", ElementCode::Kind::signed_int, 4},
    {"I64", ElementCode::Kind::signed_int, 8},   {"F16", ElementCode::Kind::real, 2},
    {"F32", ElementCode::Kind::real, 4},         {"F64", ElementCode::Kind::real, 8},
    {"BF16", ElementCode::Kind::bfloat, 2}};

template <class T>
constexpr Dtype dtype_of() {
  constexpr ElementCode code = element_code<std::remove_const_t<T>>();
  for (const Dtype& type : dtypes) {
    if (type.kind == code.kind && type.bytes == code.bytes) return type;
  }
  return {};
}

constexpr Dtype dtype_named(std::string_view name) {
  for (const Dtype& type : dtypes) {
    if (type.name == name) return type;
  }
  return {};
}

template <class T>
concept StoredElement = dtype_of<T>().bytes > 0;

}  // namespace rankops::detail
