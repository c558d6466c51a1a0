# Shared by ./run and its scripts, which set $root first.

jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}
conda=$(command -v micromamba || command -v mamba || command -v conda || true)
if command -v ninja >/dev/null; then export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}; fi

require() {
  for program in "$@"; do
    command -v "$program" >/dev/null || {
      echo "./run: $program is needed for this, but is not on the PATH" >&2
      exit 1
    }
  done
}

# conda_prefix NAME PACKAGE...: makes build/NAME hold these packages.
conda_prefix() {
  local prefix=$root/build/$1
  shift
  [[ -f $prefix/.packages && $(<"$prefix/.packages") == "$*" ]] && return
  echo "installing $* into $prefix" >&2
  rm -rf "$prefix"
  "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2
  echo "$*" >"$prefix/.packages"
}

# Without conda, CMake finds or fetches the same versions.
install_dependencies() {
  [[ -z $conda ]] || conda_prefix deps xtensor=0.27.1 xsimd=13.2 catch2=3.16 nlohmann_json=3.12 xxhash=0.8 dlpack=1.3
}

# Makes build/peers hold PyTorch and the other peers of the benchmarks.
install_peers() {
  [[ -n $conda ]] || require micromamba
  conda_prefix peers pytorch-cpu=2.14 'libblas=*=*mkl' onednn 'libopenblas=*=*openmp*' libboost-headers \
    'onnxruntime-cpp=*=*cpu' matplotlib-base pip
}

# After install_peers: those that only products and whole models race, in a prefix that CI does not
# need. OpenVINO's wheel has its C++ headers too, and comes without its package for telemetry.
install_product_peers() {
  conda_prefix product_peers libxsmm=2 sysroot_linux-64=2.39
  [[ -d $root/build/product_peers/onnxruntime ]] || "$root/build/peers/bin/python" -m pip install --quiet \
    --no-deps --root-user-action ignore --target "$root/build/product_peers" 'openvino==2026.4.*' \
    'onnxruntime==1.32.*' 'onnx==1.24.*' protobuf ml_dtypes flatbuffers
}

# Runs a program that links those. This LIBXSMM needs glibc 2.38, which is newer than Debian 12's.
with_product_peers() {
  local libraries=$root/build/product_peers/x86_64-conda-linux-gnu/sysroot/lib64
  if printf '2.38\n%s\n' "$(getconf GNU_LIBC_VERSION | cut -d ' ' -f 2)" | sort --version-sort --check=quiet; then
    "$@"
  else
    "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$@"
  fi
}

# install_pytorch_package DIRECTORY FLAGS: makes DIRECTORY/environment hold the peers, and a wheel of
# the PyTorch package that is built for this processor with these flags.
install_pytorch_package() {
  local work=$1
  local pip=("$work/environment/bin/python" -m pip --quiet)
  "$root/build/peers/bin/python" -m venv --system-site-packages --without-pip "$work/environment"
  "${pip[@]}" install scikit-build-core==1.1.1
  rm -rf "$work/wheel"
  "${pip[@]}" wheel --no-build-isolation --no-deps "$root" --wheel-dir "$work/wheel" \
    -C build-dir="$work/build" -C cmake.define.RANKOPS_TORCH_MARCH=native \
    -C cmake.define.CMAKE_CXX_FLAGS_RELEASE="$2"
  "${pip[@]}" install --no-deps --force-reinstall "$work"/wheel/*.whl
}

# configure PRESET [OPTION...]
configure() {
  require cmake
  install_dependencies
  (cd "$root" && cmake --preset "$1" --log-level WARNING "${@:2}")
}

# build PRESET [OPTION...]
build() {
  configure "$1"
  (cd "$root" && cmake --build --preset "$1" --parallel "$jobs" "${@:2}")
}

has_gpu() { nvidia-smi --list-gpus 2>/dev/null | grep -q ^GPU; }

# Open MPI has to be told that more ranks than cores, and the root user of a container, are meant.
with_open_mpi() {
  OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 "$@"
}

run_mpi() { with_open_mpi mpirun "$@"; }
