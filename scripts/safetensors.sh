#!/usr/bin/env bash
# Exchanges files with Python's safetensors package, from PyTorch and from NumPy.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/scripts/common.sh"
python=$root/build/peers/bin/python

install_peers
"$python" -m pip install --quiet --no-deps --root-user-action ignore safetensors==0.8.0 xxhash==3.6.0
build default --target checkpoint_tests
"$python" -B "$root/test/checkpoint/exchange.py" "$root/build/default/test/checkpoint/checkpoint_tests"
