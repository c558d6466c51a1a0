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
# through the files that CMake joins them in. Generated files that only include one header would
# show nothing.
configure lint
run-clang-tidy-19 -quiet -j "$jobs" -p build/lint \
  "^$root/(cmake|docs|test(?!/operators)|bench/gpu)/|/emulated_tests\.cpp$|/(cpu|mpi)_tests\.dir/Unity/"

# The benchmarks and the PyTorch package are not part of that build. Most of the time goes into the
# library's templates, so files that can be are checked as one.
install_peers
join() { printf '#include "%s"\n' "$@"; }
join $(grep -L 'int main' bench/*.cpp) >build/lint/benchmarks.cpp
{
  echo '#define TORCH_TARGET_VERSION 0x020b000000000000'
  join $(find python/src -name '*.cpp' | sort)
} >build/lint/package.cpp
printf '%s\n' build/lint/{benchmarks,package}.cpp $(grep -l 'int main' bench/*.cpp) \
  bench/models/library.cpp |
  xargs -P "$jobs" -I {} clang-tidy-19 --quiet {} -- -std=c++20 -fopenmp -DRANKOPS_DISPATCH -I "$root" \
    -I "$root/include" -I "$root/bench" -isystem build/deps/include -isystem build/peers/include \
    $(mpicxx --showme:compile)
