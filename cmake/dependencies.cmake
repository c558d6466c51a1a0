# Finds xtensor and xsimd, or fetches them. Sets RANKOPS_DEPENDENCIES to what to link, and
# RANKOPS_FOUND_PACKAGES and RANKOPS_FETCHED_HEADERS to what an installed copy has to find or carry.
include(FetchContent)
find_package(Threads REQUIRED)

set(RANKOPS_DEPENDENCIES)
set(RANKOPS_FOUND_PACKAGES)
set(RANKOPS_FETCHED_HEADERS)

# Headers only: their own CMake files would add options and install rules to the user's project.
macro(rankops_fetch_headers name tag)
  FetchContent_Declare(rankops_${name}
    GIT_REPOSITORY https://github.com/xtensor-stack/${name}.git
    GIT_TAG ${tag}
    GIT_SHALLOW ON
    SOURCE_SUBDIR headers-only)
  FetchContent_MakeAvailable(rankops_${name})
  add_library(rankops_fetched_${name} INTERFACE IMPORTED GLOBAL)
  target_include_directories(rankops_fetched_${name} INTERFACE ${rankops_${name}_SOURCE_DIR}/include)
  list(APPEND RANKOPS_DEPENDENCIES $<BUILD_INTERFACE:rankops_fetched_${name}>)
  list(APPEND RANKOPS_FETCHED_HEADERS ${rankops_${name}_SOURCE_DIR}/include/)
endmacro()

macro(rankops_use name tag)
  if(NOT TARGET ${name})
    find_package(${name} CONFIG QUIET)
  endif()
  if(TARGET ${name})
    list(APPEND RANKOPS_DEPENDENCIES ${name})
    list(APPEND RANKOPS_FOUND_PACKAGES ${name})
  else()
    rankops_fetch_headers(${name} ${tag})
  endif()
endmacro()

rankops_use(xsimd 13.2.0)
# Not by find_package, to which each major version of xsimd is incompatible with every other.
if(TARGET xsimd AND xsimd_VERSION AND xsimd_VERSION VERSION_LESS 8.1)
  message(FATAL_ERROR "rankops needs xsimd 8.1 or later, but found ${xsimd_VERSION} in ${xsimd_DIR}. "
    "Set xsimd_DIR to a later one, or CMAKE_DISABLE_FIND_PACKAGE_xsimd to have one fetched.")
endif()
rankops_use(xtensor 0.27.1)
if(NOT TARGET xtensor)
  rankops_use(xtl 0.8.2)
endif()
