# shellcheck shell=bash
# Sourced by the other scripts: finds or installs what building and testing need.
#
#   PPTRAIN_TOOLCHAIN  system | conda. By default the system's packages where they can be had, else conda-forge.
#   PPTRAIN_CUDA       ON | OFF. By default ON wherever there is an NVIDIA GPU or a CUDA toolkit.
#   PPTRAIN_CACHE      where conda-forge environments go; ~/.cache/pptrain
#   PPTRAIN_BUILD      the build folder, absolute or within the checkout; build

# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../launch/common.sh"
cache=${PPTRAIN_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/pptrain}

debian_packages=(g++ cmake ninja-build pkgconf ca-certificates python3 python3-jinja2 doctest-dev libboost-context-dev
  libboost-iostreams-dev libboost-program-options-dev libcurl4-openssl-dev libdnnl-dev libeigen3-dev libfmt-dev
  libhdf5-dev libpcre2-dev libssl-dev libtomlplusplus-dev libutf8proc-dev libxxhash-dev libyaml-cpp-dev
  nlohmann-json3-dev)
# g++ 12 is the newest that every CUDA 12 accepts, and CUDA 12.9 runs on every driver from 525 on.
conda_packages=(gxx=12 gcc=12 cmake ninja pkg-config python jinja2 doctest libboost-devel libcurl "onednn=*=omp*" eigen
  libutf8proc fmt "hdf5=*=nompi*" pcre2 openssl tomlplusplus xxhash yaml-cpp nlohmann_json)
conda_cuda_packages=(cuda-version=12.9 cuda-nvcc cuda-cudart-dev cuda-nvtx-dev libcublas-dev "nccl>=2.26")

can_use_apt() { [[ $EUID == 0 ]] && has apt-get; }

missing_debian_packages() {
  local package
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || echo "$package"
  done
}

# Fails, without installing anything, if a package cannot be had.
apt_install() {
  local missing
  mapfile -t missing < <(missing_debian_packages "$@")
  ((${#missing[@]} == 0)) && return
  can_use_apt && apt-get update -qq >&2 &&
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

conda_program() {
  local program
  for program in micromamba mamba conda "$cache/micromamba"; do
    has "$program" && echo "$program" && return
  done
  mkdir -p "$cache"
  local release=https://github.com/mamba-org/micromamba-releases/releases/latest/download
  curl -fsSL -o "$cache/micromamba.partial" "$release/micromamba-linux-$(uname -m | sed s/x86_64/64/)" ||
    die "cannot download micromamba. Install micromamba, mamba or conda, and run this again"
  chmod +x "$cache/micromamba.partial"
  mv "$cache/micromamba.partial" "$cache/micromamba"
  echo "$cache/micromamba"
}

# conda_environment NAME PACKAGE... [--pip REQUIREMENT...] prints the folder of an environment with exactly these packages.
conda_environment() {
  local folder program packages=()
  folder=$cache/$1-$(cksum <<<"$*" | cut -d' ' -f1)
  shift
  if [[ ! -e $folder/.complete ]]; then
    echo "Installing into $folder: $*" >&2
    program=$(conda_program) || exit
    rm -rf "$folder"
    while (($# > 0)) && [[ $1 != --pip ]]; do
      packages+=("$1")
      shift
    done
    "$program" create -y -q -p "$folder" --override-channels -c conda-forge "${packages[@]}" >&2 || die "the installation failed"
    if (($# > 0)); then
      # Without -s, pip would count the user's own site-packages as installed here.
      "$folder/bin/python" -s -m pip install -q --root-user-action=ignore "${@:2}" >&2 || die "the installation with pip failed"
    fi
    touch "$folder/.complete"
  fi
  echo "$folder"
}

# Also finds a card whose driver is missing.
has_gpu() {
  local device
  nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null && return
  for device in /sys/bus/pci/devices/*; do
    grep -qs 0x10de "$device/vendor" && grep -qs '^0x03' "$device/class" && return
  done
  return 1
}

# The newest major version of CUDA that the driver runs. Without a driver, any.
driver_cuda_major() {
  local driver
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | sed -n '1s/^\([0-9]*\)\..*/\1/p')
  if [[ -z $driver ]] || ((driver >= 580)); then
    echo 13
  elif ((driver >= 525)); then
    echo 12
  else
    die "the NVIDIA driver is version $driver, and CUDA 12 needs 525 or later. Update the driver"
  fi
}

# From compute capability 10 on, as on the RTX 50 series, cards need CUDA 12.8 and NCCL 2.26.
has_blackwell_gpu() {
  nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^[1-9][0-9]\.' >/dev/null
}

# installed_toolkits NEWEST_MAJOR prints each nvcc on this machine that suits the driver and the cards.
installed_toolkits() {
  local newest=$1 oldest=1200 nvcc major minor
  if has_blackwell_gpu; then oldest=1208; fi
  for nvcc in "${CUDACXX:-}" "$(command -v nvcc)" "${CUDA_HOME:-}/bin/nvcc" /usr/local/cuda{,-*}/bin/nvcc; do
    [[ -x $nvcc ]] || continue
    read -r major minor < <("$nvcc" --version | sed -n 's/.*release \([0-9]*\)\.\([0-9]*\).*/\1 \2/p') || continue
    if ((100 * major + minor >= oldest && major <= newest)); then echo "$nvcc"; fi
  done
}

has_nccl_beside() {
  local prefix minor oldest=18
  if has_blackwell_gpu; then oldest=26; fi
  for prefix in "${NCCL_HOME:-}" "${NCCL_ROOT:-}" "$(dirname "$1")/.." /usr /usr/local; do
    minor=$(sed -n 's/^#define NCCL_MINOR //p' "$prefix/include/nccl.h" 2>/dev/null) || continue
    return $((minor < oldest))
  done
  return 1
}

# Prints the first of those toolkits that has NCCL.
usable_nvcc() {
  local nvcc
  while read -r nvcc; do
    has_nccl_beside "$nvcc" && echo "$nvcc" && return
  done < <(installed_toolkits "$1")
  return 0
}

has_open_mpi() { has mpirun && has mpicxx && mpicxx --showme:version 2>&1 | grep 'Open MPI' >/dev/null; }

install_system_toolchain() {
  local packages=("${debian_packages[@]}")
  has_open_mpi || packages+=(libopenmpi-dev openmpi-bin)
  has dpkg-query && apt_install "${packages[@]}" && pkg-config --atleast-version=10.40 libpcre2-8
}

# Sets cmake_options and mpirun, and puts the build tools on the PATH. What the machine has comes first.
prepare_toolchain() {
  local newest nvcc cuda=${PPTRAIN_CUDA:-} needs_toolkit=false
  newest=$(driver_cuda_major) || exit
  nvcc=$(usable_nvcc "$newest")
  if [[ -z $cuda ]]; then
    cuda=OFF
    if has_gpu || [[ -n $(installed_toolkits "$newest") ]]; then cuda=ON; fi
  fi
  if [[ $cuda == ON && -z $nvcc ]]; then needs_toolkit=true; fi

  cmake_options=("-DPPTRAIN_CUDA=$cuda")
  local python=/usr/bin/python3 toolchain=${PPTRAIN_TOOLCHAIN:-}
  # Debian's and conda-forge's libraries do not mix, so a toolkit from conda-forge brings all the rest from there.
  if [[ $toolchain == conda ]] || $needs_toolkit || ! install_system_toolchain; then
    [[ $toolchain != system ]] || die "the system lacks a CUDA toolkit with NCCL that suits its cards, or some of: ${debian_packages[*]}"
    local packages=("${conda_packages[@]}") prefix
    has_open_mpi || packages+=(openmpi)
    if $needs_toolkit; then packages+=("${conda_cuda_packages[@]}"); fi
    prefix=$(conda_environment toolchain "${packages[@]}") || exit
    export PATH=$prefix/bin:$PATH PKG_CONFIG_PATH=$prefix/lib/pkgconfig CC=$prefix/bin/gcc CXX=$prefix/bin/g++
    export CUDAHOSTCXX=$CXX LDFLAGS="-L$prefix/lib -Wl,-rpath,$prefix/lib -Wl,--allow-shlib-undefined"
    cmake_options+=("-DCMAKE_PREFIX_PATH=$prefix")
    python=$prefix/bin/python3
    if $needs_toolkit; then nvcc=$prefix/bin/nvcc; fi
  fi
  cmake_options+=("-DPython3_EXECUTABLE=$python" "-DMPI_CXX_COMPILER=$(command -v mpicxx)")
  if [[ $cuda == ON ]]; then cmake_options+=("-DCMAKE_CUDA_COMPILER=$nvcc"); fi
  # shellcheck disable=SC2034
  mpirun=$(command -v mpirun)
}
