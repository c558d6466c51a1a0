#!/usr/bin/env bash
# Installs the PyTorch package into build/pytorch and tests it. Then it trains the click model on two
# processes, on the log in $1 or on synthetic pages, while a C++ program follows its feed and
# loads its checkpoint.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/scripts/common.sh"
example=$root/docs/examples/pytorch
work=$root/build/pytorch
python=$work/environment/bin/python

# Nothing here runs for long, so nothing is worth the time that optimising it takes.
flags=(-O0 -Wall -Wextra -Wconversion -Wshadow -Werror)

test_package() {
  install_pytorch_package "$work" "${flags[*]}"
  "$python" -m pip install --quiet pytest==9.0.2 safetensors==0.8.0 lightning==2.6.6 accelerate==1.16.0 \
    tensordict==0.16.2 pyre-extensions==0.0.32
  # These would otherwise bring FBGEMM's build for CUDA.
  "$python" -m pip install --quiet --no-deps torchrec==1.9.2 fbgemm-gpu-cpu==1.9.0
  "$python" -B -m pytest --quiet -p no:cacheprovider "$root/test/pytorch"
}

# This PyTorch has no CUDA, so the package leaves its CUDA half out, and there is nothing to link
# it to. It is only compiled.
compile_cuda_half() {
  if ! command -v nvcc >/dev/null; then
    echo "skipped python/src/cuda.cu, as nvcc is not on the PATH"
    return
  fi
  printf '#include "%s"\n' "$root/python/src/cuda.cu" "$root"/python/src/layers/*.cpp >"$work/cuda_half.cu"
  nvcc -std=c++20 -c -arch=compute_80 -Werror all-warnings -DUSE_CUDA -I "$root/include" \
    -I "$root/cuda" -isystem "$root/build/peers/include" "$work/cuda_half.cu" -o "$work/cuda.o"
  echo "compiled python/src/cuda.cu, but did not run it"
}

install_dependencies
install_peers
mkdir -p "$work"
test_package &
package=$!
trap wait EXIT
compile_cuda_half
"${CXX:-c++}" -std=c++20 "${flags[@]}" -I "$root/include" -isystem "$root/build/deps/include" \
  "$example/score.cpp" -pthread -o "$work/score"
wait $package

rm -rf "$work/feeds"
"$work/score" "$work/feeds" &
server=$!
GLOO_SOCKET_IFNAME=lo "$python" -B -m torch.distributed.run --standalone --local-addr 127.0.0.1 \
  --nproc-per-node 2 "$example/train.py" "$work/feeds" ${1:+--data "$1"} || {
  kill $server
  exit 1
}
wait $server
