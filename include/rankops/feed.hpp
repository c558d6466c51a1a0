// Feeds from a trainer to live servers, beside all of checkpoint.hpp. It needs the target
// rankops::checkpoint.
#pragma once

#include "rankops/checkpoint.hpp"
#include "rankops/feed/keyed_bag.hpp"
#include "rankops/feed/publisher.hpp"
#include "rankops/feed/subscriber.hpp"
