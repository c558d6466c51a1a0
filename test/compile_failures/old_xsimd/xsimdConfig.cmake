# Stands in for a package of xsimd that is too old.
add_library(xsimd INTERFACE IMPORTED)
set(xsimd_VERSION 7.6.0)
