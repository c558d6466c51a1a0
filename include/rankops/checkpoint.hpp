// Checkpoints, beside all of rankops.hpp. It needs the target rankops::checkpoint.
#pragma once

#include "rankops/checkpoint/checkpoint.hpp"
#include "rankops/rankops.hpp"
