// Stands in for a version of xsimd that is too old.
#pragma once

#define XSIMD_VERSION_MAJOR 7
#define XSIMD_VERSION_MINOR 6
