#!/usr/bin/env bash
# Checks the format of every source file, and runs clang-tidy on the C++, and ruff and mypy on the Python.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/scripts/common.sh"
cd "$root"
require clang-format-19 clang-tidy-19 run-clang-tidy-19 mpicxx

git ls-files -z --cached --others --exclude-standard '*.hpp' '*.cpp' '*.cuh' '*.cu' '*.h' |
  xargs -0 clang-format-19 --dry-run --Werror

[[ -n $conda ]] || require micromamba
conda_prefix linters ruff mypy
build/linters/bin/ruff format --check --no-cache
build/linters/bin/ruff check --no-cache
git ls-files -z '*.py' ':!test' |
  xargs -0 build/linters/bin/mypy --cache-dir build/mypy --ignore-missing-imports

# The CUDA headers and test/operators are reached through the emulated tests, and most other tests
# through the files that CMake joins them in. Generated files that only include one header, and
# kernels.cpp for a second and third instruction set, would show nothing.
configure lint
run-clang-tidy-19 -quiet -j "$jobs" -p build/lint \
  "^$root/(cmake|docs|test(?!/operators)|bench/gpu)/|/emulated_tests\.cpp$|/(cpu|mpi)_tests\.dir/Unity/"

# The benchmarks are not part of that build, and bench/peers needs the peers' own headers.
printf '%s\0' bench/*.cpp | xargs -0 -P "$jobs" -I {} clang-tidy-19 --quiet {} -- -std=c++20 -fopenmp \
  -DRANKOPS_DISPATCH -I include -I bench -isystem build/deps/include $(mpicxx --showme:compile)
