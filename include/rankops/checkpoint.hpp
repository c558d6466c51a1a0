// Checkpoints, beside all of rankops.hpp and xxHash. It needs the target rankops::checkpoint.
#pragma once

#include "rankops/checkpoint/checkpoint.hpp"
#include "rankops/checkpoint/detail/checksum.hpp"
#include "rankops/rankops.hpp"
