#!/usr/bin/env bash
# Races every benchmark, or those that match a regular expression, and reports in build/bench.
# "page" races those of docs/performance.md, and rewrites its tables and its chart.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/scripts/common.sh"
cd "$root"
filter=${1:-.}
results=build/bench/results
programs=build/bench/bench
python=build/peers/bin/python

install_peers
install_product_peers
[[ $filter != page ]] || filter=$($python -B bench/page.py --filter)
build bench
$python -m pip install --quiet --no-deps --root-user-action ignore fbgemm-gpu-cpu==1.9.0 ||
  echo "missing peer: FBGEMM, whose package did not install"
if [[ "pytorch/" =~ $filter || $filter =~ pytorch|EmbeddingBag|layer_norm|activation|mixing ||
  $filter =~ model|sizes|request|training|Cross|Mixer|Sequence ]]; then
  install_pytorch_package "$root/build/bench/pytorch" -O2
  package=build/bench/pytorch/environment/bin/python
fi
SECONDS=0
rm -rf $results && mkdir -p $results

# A peer's idle threads would otherwise spin through the next contender's turn.
export KMP_BLOCKTIME=1

matches() { [[ -n $("$@" --benchmark_filter="$filter" --benchmark_list_tests 2>/dev/null) ]]; }

# These would hold OpenBLAS to the kernels of an older processor.
unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE

if matches with_product_peers $programs/bench_operators; then
  with_product_peers $programs/bench_operators --benchmark_filter="$filter" --benchmark_out=$results/operators.json
fi

for name in checkpoint feed; do
  if matches with_product_peers $programs/bench_$name; then
    (cd $results &&
      with_product_peers "$root/$programs/bench_$name" --benchmark_filter="$filter" --benchmark_out=$name.json)
  fi
done

if [[ ! -x $programs/bench_collectives ]]; then
  echo "missing peer: MPI, so the collectives are not measured"
elif matches run_mpi -n 1 $programs/bench_collectives; then
  run_mpi --bind-to none \
    -n 1 $programs/bench_collectives --benchmark_filter="$filter" --benchmark_out=$results/ranks.json : \
    -n 1 $programs/bench_collectives --benchmark_filter="$filter"
fi

$python bench/training_step.py $programs/libbench_step.so $results/steps.json --filter "$filter"

if [[ -n ${package:-} ]]; then
  for script in modules torch_layers models/serving models/training; do
    PYTHONPATH=bench/models:build/product_peers LD_PRELOAD=$root/$programs/libbench_mkl.so \
      RANKOPS_BENCH_MODELS=$programs/libbench_models.so ORT_DISABLE_TELEMETRY=1 \
      TORCHINDUCTOR_CACHE_DIR=$root/build/bench/inductor \
      $package -B bench/$script.py "$results/${script#*/}.json" --filter "$filter"
  done
fi

if [[ "scale/compile/" =~ $filter || $filter =~ compile ]]; then
  $python bench/compile_time.py build/deps/include $results/compile_time.json --filter "$filter"
fi

compgen -G "$results/*.json" >/dev/null || {
  echo "./run: no benchmark matches $filter; names look like main/batch_fc forward/" >&2
  exit 1
}
$python bench/report.py $results/*.json --chart $results/speed.svg | tee $results/report.md
if [[ ${1:-} == page ]]; then
  $python -B bench/page.py $results/*.json
  cp $results/speed.svg docs/speed.svg
fi
echo "The races took $SECONDS s."
