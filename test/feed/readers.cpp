// The feed's tests for TSan. Other builds have them in checkpoint/main.cpp.
#include "feed/readers.hpp"
