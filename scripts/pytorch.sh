#!/usr/bin/env bash
# Installs docs/examples/pytorch into build/pytorch, tests it, and serves a model that it trained.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/scripts/common.sh"
example=$root/docs/examples/pytorch
work=$root/build/pytorch
python=$work/environment/bin/python

install_dependencies
install_peers
"$root/build/peers/bin/python" -m venv --system-site-packages --without-pip "$work/environment"

# The kernels are built for this processor alone, which takes a third of the time.
test_package() {
  "$python" -m pip install --quiet scikit-build-core==1.1.1 pytest==9.0.2 safetensors==0.8.0
  "$python" -m pip install --quiet --no-build-isolation "$example" -C build-dir="$work/build" \
    -C cmake.define.RANKOPS_TORCH_MARCH=native \
    -C cmake.define.CMAKE_CXX_FLAGS_RELEASE="-O2 -Wall -Wextra -Wconversion -Wshadow -Werror"
  "$python" -B -m pytest --quiet -p no:cacheprovider "$root/test/pytorch"
}

# This PyTorch has no CUDA, so the package leaves its CUDA half out, and there is nothing to link
# it to. It is only compiled.
compile_cuda_half() {
  if ! command -v nvcc >/dev/null; then
    echo "skipped src/cuda.cu, as nvcc is not on the PATH"
    return
  fi
  nvcc -std=c++20 -c -arch=compute_80 -Werror all-warnings -DUSE_CUDA -I "$root/include" \
    -I "$root/cuda" -isystem "$root/build/peers/include" "$example/src/cuda.cu" -o "$work/cuda.o"
  echo "compiled src/cuda.cu, but did not run it"
}

test_package &
package=$!
trap wait EXIT
compile_cuda_half
build default --target score_pytorch_model
wait $package
"$python" -B "$example/train.py" "$work/model"
"$root/build/default/docs/examples/score_pytorch_model" "$work/model"
