#!/usr/bin/env bash
# Installs the PyTorch package into build/pytorch, tests it, and serves a model that it trained.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/scripts/common.sh"
work=$root/build/pytorch
python=$work/environment/bin/python

test_package() {
  install_pytorch_package
  "$python" -m pip install --quiet pytest==9.0.2 safetensors==0.8.0
  "$python" -B -m pytest --quiet -p no:cacheprovider "$root/test/pytorch"
}

# This PyTorch has no CUDA, so the package leaves its CUDA half out, and there is nothing to link
# it to. It is only compiled.
compile_cuda_half() {
  if ! command -v nvcc >/dev/null; then
    echo "skipped python/src/cuda.cu, as nvcc is not on the PATH"
    return
  fi
  nvcc -std=c++20 -c -arch=compute_80 -Werror all-warnings -DUSE_CUDA -I "$root/include" \
    -I "$root/cuda" -isystem "$root/build/peers/include" "$root/python/src/cuda.cu" -o "$work/cuda.o"
  echo "compiled python/src/cuda.cu, but did not run it"
}

install_dependencies
install_peers
mkdir -p "$work"
test_package &
package=$!
trap wait EXIT
compile_cuda_half
build default --target score_pytorch_model
wait $package
"$python" -B "$root/docs/examples/pytorch/train.py" "$work/model"
"$root/build/default/docs/examples/score_pytorch_model" "$work/model"
