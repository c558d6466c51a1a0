#!/usr/bin/env bash
# Fuzzes the readers of checkpoints and feeds under ASan and UBSan. The corpus grows in build/fuzz.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/scripts/common.sh"
require clang++-19
install_dependencies
mkdir -p "$root/build/fuzz/corpus"
cd "$root/build/fuzz"

clang++-19 -std=c++20 -O1 -g1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
  -I "$root/include" -I "$root/test" -isystem "$root/build/deps/include" \
  -DRANKOPS_TEST_DIRECTORY="\"$root/test\"" "$root/test/checkpoint/fuzzer.cpp" -o fuzzer
./fuzzer corpus -max_total_time="${1:-120}" -malloc_limit_mb=64 -timeout=20
