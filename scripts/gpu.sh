#!/usr/bin/env bash
# Builds a folder that tests and benchmarks the CUDA back end by itself, and runs it.
#
#   ./run gpu [OPTION...]            both; see scripts/gpu_run.py for the options
#   ./run gpu build                  only build/gpu-kit, which needs no GPU
#   ./run gpu rehearse [OPTION...]   the examples and the benchmark, under the host emulation
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/scripts/common.sh"

die() {
  echo "./run gpu: $*" >&2
  exit 1
}

# pack FOLDER BENCH CLICKS STEP [TESTS PROGRAM...]
pack() {
  rm -rf "$1" && mkdir -p "$1"/{bin,lib,bench}
  strip -o "$1/lib/bench.so" "$2"
  strip -o "$1/bin/train_clicks" "$3"
  strip -o "$1/bin/training_step" "$4"
  cp "$root"/bench/gpu/*.py "$1/bench"
  cp "$root/scripts/gpu_run.py" "$1/run"
  echo "Built from $(git -C "$root" describe --always --dirty 2>/dev/null || echo "a copy")." >"$1/built.txt"
  (($# > 4)) || return 0
  strip -o "$1/bin/tests" "$5"
  for program in "${@:6}"; do strip -o "$1/bin/${program##*/}" "$program"; done
  # Catch2, and the C++ run-time that came with it. cuBLAS and NCCL are far too large to carry.
  ldd "$5" | awk '$1 ~ /Catch2|stdc\+\+|gcc_s/ { print $1, $3 }' | while read -r name path; do
    strip -o "$1/lib/$name" "$path"
  done
}

build_kit() {
  local made=$root/build/gpu kit=$root/build/gpu-kit
  # A machine that was set up for PyTorch often has NCCL only in PyTorch's own package.
  NCCL_ROOT=${NCCL_ROOT:-$(python3 -c 'import nvidia.nccl as n; print(*n.__path__)' 2>/dev/null || true)}
  export NCCL_ROOT
  # Outside CI, a new warning of another nvcc must not cost the chance to run.
  if [[ -n ${CI:-} ]]; then configure gpu; else configure gpu --compile-no-warning-as-error; fi
  cmake --build "$made" --parallel "$jobs" --target rankops_gpu_tests rankops_gpu_bench \
    train_clicks_cuda cuda_training_step keyed_gpu checkpoint_on_device rankops_older_gpus
  pack "$kit" "$made/bench/gpu/librankops_gpu_bench.so" \
    "$made"/docs/examples/{train_clicks_cuda,cuda_training_step} "$made/test/cuda/rankops_gpu_tests" \
    "$made/docs/examples/keyed_gpu" "$made/test/checkpoint/checkpoint_on_device"
  LD_LIBRARY_PATH=$kit/lib:${LD_LIBRARY_PATH:-} "$kit/bin/tests" '[host]'
  local mebibytes
  mebibytes=$(du -sm "$kit" | cut -f1)
  echo "$kit holds $mebibytes MiB; copy it to a machine with a GPU, and start its ./run"
  ((mebibytes < 50)) || [[ -n ${CUDAARCHS:-} ]] || die "that is too large"
}

case ${1:-} in
  build) build_kit ;;
  rehearse)
    made=$root/build/emulated
    install_peers
    build emulated --target rankops_gpu_bench train_clicks_emulated training_step_emulated \
      keyed_gpu_emulated
    ctest --test-dir "$made" --output-on-failure --no-tests=error -R cuda.emulated.keyed_gpu
    pack "$made/kit" "$made/bench/gpu/librankops_gpu_bench.so" \
      "$made"/test/cuda/emulation/{train_clicks_emulated,training_step_emulated}
    "$root/build/peers/bin/python" "$made/kit/run" --emulated --seconds 1800 "${@:2}"
    ;;
  *)
    has_gpu || die "no GPU is available; try ./run gpu build, or ./run gpu rehearse"
    CUDAARCHS=${CUDAARCHS:-native} build_kit
    python3 "$root/build/gpu-kit/run" "$@"
    ;;
esac
