# shellcheck shell=bash
# Creates and enters the conda-forge environments under tools/environments. Sourced by ./dev,
# and by the backend with which pip builds.

cache=${LOCKSTEP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/lockstep}
environments=$(dirname "${BASH_SOURCE[0]}")/environments

readonly micromamba_release=2.9.0-0
readonly micromamba_sha256=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3
readonly torchft_release=0.2.0

die() {
  echo "dev: $*" >&2
  exit 1
}

choose_toolchain() {
  case ${LOCKSTEP_TOOLCHAIN:-} in
    cpu | cuda) echo "$LOCKSTEP_TOOLCHAIN" ;;
    "") if [[ -e /proc/driver/nvidia/version ]] || nvidia-smi -L &>/dev/null; then echo cuda; else echo cpu; fi ;;
    *) die "LOCKSTEP_TOOLCHAIN is '$LOCKSTEP_TOOLCHAIN'; use cpu or cuda" ;;
  esac
}

# Prints how many compilers may run at once. A source that includes libtorch takes up to 2 GB to compile.
build_jobs() {
  local cores by_memory limit
  cores=$(env -u OMP_NUM_THREADS nproc)
  by_memory=$(awk '/^MemAvailable/ { print int($2 / 2000000) + 1 }' /proc/meminfo)
  limit=$(cat /sys/fs/cgroup/memory.max 2>/dev/null || true)
  if [[ $limit =~ ^[0-9]+$ ]] && ((limit / 2000000000 < by_memory)); then
    by_memory=$((limit < 2000000000 ? 1 : limit / 2000000000))
  fi
  echo $((cores < by_memory ? cores : by_memory))
}

fetch_micromamba() {
  local target=$1
  local url=https://github.com/mamba-org/micromamba-releases/releases/download/$micromamba_release/micromamba-linux-64
  [[ $(uname -sm) == "Linux x86_64" ]] || die "the toolchain is pinned for x86-64 Linux, not $(uname -sm)"
  echo "dev: fetching micromamba $micromamba_release" >&2
  mkdir -p "$(dirname "$target")"
  if command -v curl >/dev/null; then
    curl --fail --silent --show-error --location --output "$target.part" "$url"
  else
    wget --quiet --output-document "$target.part" "$url"
  fi || die "cannot download $url; put micromamba, mamba or conda on the PATH"
  if [[ $(sha256sum <"$target.part") != "$micromamba_sha256 "* ]]; then
    rm "$target.part"
    die "the download from $url has the wrong checksum; put micromamba, mamba or conda on the PATH"
  fi
  chmod +x "$target.part"
  mv "$target.part" "$target"
}

package_manager() {
  local name fetched=$cache/bin/micromamba-$micromamba_release
  for name in micromamba mamba conda; do
    if type -P "$name"; then return; fi
  done
  [[ -x $fetched ]] || fetch_micromamba "$fetched"
  echo "$fetched"
}

# Prints the prefix of environment $1, creating it if need be. The prefix names the file's contents,
# so checkouts with different pins don't disturb each other.
ensure_environment() (
  file=$environments/$1.yaml
  prefix=$cache/envs/$1-$(sha256sum <"$file" | cut -c1-12)
  mkdir -p "$cache/envs"
  exec 9>"$prefix.lock"
  flock 9
  if [[ ! -e $prefix/.complete ]]; then
    manager=$(package_manager) || exit
    echo "dev: creating the $1 environment in $prefix" >&2
    rm -rf "$prefix"
    # Lets the CUDA environment solve on a machine that only compiles.
    [[ $1 != cuda ]] || export CONDA_OVERRIDE_CUDA=${CONDA_OVERRIDE_CUDA:-12.9}
    case $(basename "$manager") in
      micromamba*)
        MAMBA_ROOT_PREFIX=${MAMBA_ROOT_PREFIX:-$cache/mamba} \
          "$manager" create --yes --quiet --prefix "$prefix" --file "$file"
        ;;
      *) CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$manager" env create --quiet --prefix "$prefix" --file "$file" ;;
    esac >&2 || die "could not create the $1 environment from $file"
    touch "$prefix/.complete"
  fi
  echo "$prefix"
)

# Prints the prefix of a virtual environment with torchft, for the benchmarks. It extends the
# active environment, so that all contenders run on the same PyTorch.
ensure_torchft() {
  local prefix=$CONDA_PREFIX-torchft-$torchft_release
  if [[ ! -e $prefix/.complete ]]; then
    echo "dev: installing torchft $torchft_release in $prefix" >&2
    # torchft imports a class that later versions of OpenTelemetry lack.
    { python -m venv --clear --system-site-packages "$prefix" &&
      "$prefix/bin/python" -m pip install --quiet "torchft==$torchft_release" "opentelemetry-sdk==1.39.*"; } >&2 ||
      die "could not install torchft"
    touch "$prefix/.complete"
  fi
  echo "$prefix"
}

# Prints the folder of the optional libraries, for PYTHONPATH. They are in a virtual environment that
# extends the active one, so pip installs no second PyTorch.
ensure_extras() (
  pins=$environments/extras.txt
  prefix=$CONDA_PREFIX-extras-$(sha256sum <"$pins" | cut -c1-12)
  exec 9>"$prefix.lock"
  flock 9
  if [[ ! -e $prefix/.complete ]]; then
    echo "dev: installing the optional libraries in $prefix" >&2
    { python -m venv --clear --system-site-packages "$prefix" &&
      "$prefix/bin/python" -m pip install --quiet --requirement "$pins"; } >&2 ||
      die "could not install the libraries of $pins"
    touch "$prefix/.complete"
  fi
  "$prefix/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
)

# Does what `conda activate` does, without needing conda's shell hook.
activate() {
  local prefix script
  prefix=$(ensure_environment "$1") || exit
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache}
  [[ ${CONDA_PREFIX:-} != "$prefix" ]] || return 0
  export CONDA_PREFIX=$prefix PATH=$prefix/bin:$PATH
  set +eu # The packages' scripts read variables that may be unset.
  for script in "$prefix"/etc/conda/activate.d/*.sh; do
    # shellcheck source=/dev/null
    [[ ! -e $script ]] || source "$script" >/dev/null
  done
  set -eu
}
