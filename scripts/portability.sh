#!/usr/bin/env bash
# Uses rankops from outside the checkout, in each supported way. Needs Debian 12 on x86-64.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/scripts/common.sh"
require git g++ clang++-19 aarch64-linux-gnu-g++ qemu-aarch64 apt-get
[[ -n $conda ]] || require micromamba
install_dependencies
conda_prefix cmake4 'cmake>=4.4,<5'
conda_prefix cuda12 cuda-version=12.4 cuda-nvcc-impl cuda-cudart-dev cuda-cccl libcublas-dev

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
current=$root/build/deps
debian=$work/debian/usr
warnings="-Wall -Wextra -Wpedantic -Wconversion -Werror"

# Unpacked rather than installed, so that no other build finds them.
apt-get -qq -o APT::Sandbox::User=root download libxtensor-dev libxsimd-dev xtl-dev
for package in *.deb; do dpkg --extract "$package" debian; done

snapshot() {
  git -C "$1" init --quiet --initial-branch main
  git -C "$1" add .
  git -C "$1" -c user.name=test -c user.email=test@example.invalid commit --quiet --message snapshot
}

# The working tree as a repository, and as a package that is unpacked somewhere else.
mkdir repository moved
git -C "$root" ls-files -z --cached --others --exclude-standard | tar -C "$root" --null -T - -c | tar -C repository -x
snapshot repository
cmake -S repository -B package -DCMAKE_PREFIX_PATH="$current" >/dev/null
(cd package && cpack >/dev/null)
tar -C moved --strip-components 1 -xf package/rankops-*.tar.gz

# consume NAME COMPILER FLAGS OPTION...
consume() {
  CXX=$2 CXXFLAGS="$warnings $3" cmake -S "$root/test/consumer" -B "$1" "${@:4}"
  cmake --build "$1"
  "$1/every_operator"
}

# configure_guides NAME COMPILER FLAGS OPTION...: the project of docs/guides, and nothing else.
configure_guides() {
  cmake -DGUIDES_PROJECT="$work/$1" -P "$root/test/docs/extract_guides.cmake"
  CXX=$2 CXXFLAGS="$warnings $3" cmake -S "$1" -B "$1/build" "${@:4}"
}

# Once it is fetched, rankops is a subdirectory, which another check builds.
guides_fetched_gcc() {
  configure_guides fetched g++ "" -DCMAKE_PREFIX_PATH="$current" -DRANKOPS_URL="file://$work/repository" \
    -DCMAKE_DISABLE_FIND_PACKAGE_{MPI,CUDAToolkit,Catch2}=ON
  [[ -d fetched/build/_deps/rankops-src ]]
}
# With no address to fetch from, and the newest CMake. Most other checks use the system's. Clang sees
# the kernels for AVX-512 in ./run lint.
guides_installed_clang() {
  local PATH=$root/build/cmake4/bin:$PATH
  configure_guides installed clang++-19 --no-system-header-prefix=rankops/ \
    -DCMAKE_PREFIX_PATH="$work/moved;$current" -DRANKOPS_DISPATCH_SETS=avx2
  cmake --build installed/build
  with_open_mpi cmake -DPROGRAMS="$work/installed/build" -P "$root/test/docs/run_guides.cmake"
  [[ -x installed/build/train_mpi ]] || ! command -v mpirun

  # A consumer must be able to export a target that links rankops::dispatch.
  echo "add_subdirectory(\"$root/test/consumer\" consumer)" >>installed/CMakeLists.txt
  cmake -DLINK=rankops::dispatch installed/build
}
subdirectory_gcc_debian() {
  consume "${FUNCNAME[0]}" g++ -mavx2 -DCMAKE_PREFIX_PATH="$debian" -DCHECKOUT="$work/repository"
}
installed_clang_debian() {
  consume "${FUNCNAME[0]}" clang++-19 "-fno-relaxed-template-template-args -Wno-deprecated" \
    -DCMAKE_PREFIX_PATH="$work/moved;$debian"
}
# No package is found, so headers are "fetched", from folders that stand in for the downloads.
carried_headers() {
  cmake -S repository -B carried -DCMAKE_DISABLE_FIND_PACKAGE_{xsimd,xtensor,xtl}=ON \
    -DFETCHCONTENT_SOURCE_DIR_RANKOPS_{XSIMD,XTENSOR,XTL}="$current"
  cmake --install carried --prefix carried/prefix >/dev/null
  CXXFLAGS=$warnings cmake -S "$root/test/consumer" -B carried/consumer -DCMAKE_PREFIX_PATH="$work/carried/prefix"
  cmake --build carried/consumer --target click_log one_call
}
# The installed package fetches the libraries of checkpoints, here from repositories that stand in
# for theirs. The checks with Debian's packages lack both, and link neither.
fetched_for_checkpoints() {
  mkdir -p mirror/nlohmann/json.git/include mirror/Cyan4973/xxHash.git
  cp -r "$current/include/nlohmann" mirror/nlohmann/json.git/include
  cp "$current/include/xxhash.h" mirror/Cyan4973/xxHash.git
  for tagged in nlohmann/json.git:v3.12.0 Cyan4973/xxHash.git:v0.8.3; do
    snapshot "mirror/${tagged%:*}"
    git -C "mirror/${tagged%:*}" tag "${tagged#*:}"
  done
  CXXFLAGS=$warnings cmake -S "$root/test/consumer" -B saving -DCMAKE_PREFIX_PATH="$work/moved;$debian" \
    -DCMAKE_DISABLE_FIND_PACKAGE_{nlohmann_json,xxHash}=ON
  GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0="url.file://$work/mirror/.insteadOf" GIT_CONFIG_VALUE_0=https://github.com/ \
    cmake --build saving --target save_and_load
  saving/save_and_load saving/model
}
newest_cmake() {
  local PATH=$root/build/cmake4/bin:$PATH
  cmake -S repository -B newest -Werror=author -Werror=deprecated -DCMAKE_PREFIX_PATH="$current"
  cmake --install newest --prefix newest/prefix >/dev/null
  cmake -S "$root/test/consumer" -B newest/consumer -DCMAKE_PREFIX_PATH="$work/newest/prefix;$current" \
    -DLINK=rankops::dispatch
}
oldest_cuda() {
  local toolkit=$root/build/cuda12
  "$toolkit/bin/nvcc" -std=c++20 -arch=sm_80 -I "$root/include" -I "$root/cuda" \
    -I "$toolkit/targets/x86_64-linux/include" -c "$root/test/cuda/older_gpus.cu" -o oldest_cuda.o
}
# A consumer that links rankops::nccl only configures if that target exists.
newest_cmake_nccl() {
  command -v nvcc || return 0
  "$root/build/cmake4/bin/cmake" -S "$root/test/cuda/consumer" -B newest_nccl \
    -DRANKOPS_CHECKOUT="$work/repository" -DCMAKE_PREFIX_PATH="$current" -DCMAKE_CUDA_ARCHITECTURES=80
}
neon() {
  aarch64-linux-gnu-g++ -std=c++20 -O1 -static $warnings -I "$root/include" -isystem "$current/include" \
    "$root/test/isa/all_types.cpp" -o neon
  qemu-aarch64 neon | grep 'right on neon'
}

# The longest come first. Name some as arguments to run only those.
checks=(guides_installed_clang neon subdirectory_gcc_debian oldest_cuda installed_clang_debian
  guides_fetched_gcc carried_headers fetched_for_checkpoints newest_cmake newest_cmake_nccl)
(($# == 0)) || checks=("$@")
for check in "${checks[@]}"; do
  while (($(jobs -r | wc -l) >= jobs)); do wait -n || true; done
  (CMAKE_BUILD_PARALLEL_LEVEL=1 "$check"; touch "$check.passed") >"$check.log" 2>&1 &
done
wait

failed=0
for check in "${checks[@]}"; do
  if [[ -f $check.passed ]]; then
    echo "passed: $check"
  else
    cat "$check.log"
    echo "FAILED: $check"
    failed=$((failed + 1))
  fi
done
echo "$((${#checks[@]} - failed)) passed, $failed failed"
((failed == 0))
