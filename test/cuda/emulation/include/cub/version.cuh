// The stand-ins keep to the rules of the oldest CUB that we support, which is CUDA 12.4's.
#pragma once

#define CUB_VERSION 200301
