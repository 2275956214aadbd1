#!/usr/bin/env bash
# usage: lint.sh lint|format LINTERS_BIN BUILD_DIR [FILE...]
# Run by ./dev, within the toolchain. Without files it takes all that git does not ignore.
set -euo pipefail

mode=$1 linters=$2 build_dir=$3
shift 3
root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
files=()
for file in "$@"; do files+=("$(realpath --relative-to "$root" "$file")"); done
cd "$root"
if ((${#files[@]} == 0)); then mapfile -t files < <(git ls-files --cached --others --exclude-standard); fi
# A link and its target have become one path, which mypy would take for two modules of one name.
mapfile -t files < <(printf '%s\n' "${files[@]}" | sort -u)

failed=()

# check PATTERN COMMAND...: runs the command on the files that match, if there are any.
check() {
  local pattern=$1 file matching=()
  shift
  for file in "${files[@]}"; do
    if [[ $file =~ $pattern && -f $file ]]; then matching+=("$file"); fi
  done
  ((${#matching[@]} > 0)) || return 0
  echo "== ${1##*/}"
  "$@" "${matching[@]}" || failed+=("${1##*/}")
}

buf_lint() { "$linters/buf" lint proto && "$linters/buf" format --diff --exit-code proto; }
buf_format() { "$linters/buf" format --write proto; }

# Prints the translation unit that holds each source: itself, or its target's in a unity build. A source
# that this toolchain does not compile, such as the test of nccl.h without CUDA, is left to the other.
units_of() {
  local file unities
  mapfile -t unities < <(sed -n 's/.*"file": "\(.*unity_0_cxx.cxx\)".*/\1/p' "$build_dir/compile_commands.json")
  for file in "$@"; do
    if grep -qF "\"$root/$file\"" "$build_dir/compile_commands.json"; then
      echo "$root/$file"
    else
      grep -lF "\"$root/$file\"" /dev/null "${unities[@]}" || true
    fi
  done | sort -ru
}

clang_tidy() {
  # Clang cannot read GCC's precompiled headers.
  mkdir -p "$build_dir/tidy"
  sed -E 's/ -include [^ ]*cmake_pch[^ ]*//' "$build_dir/compile_commands.json" >"$build_dir/tidy/compile_commands.json"
  units_of "$@" | xargs -d '\n' --no-run-if-empty -n 1 -P "$(nproc)" \
    "$linters/clang-tidy" -p "$build_dir/tidy" --config-file "$root/.clang-tidy" --quiet --extra-arg=-fno-caret-diagnostics \
    --extra-arg=-Wthread-safety --extra-arg="--gcc-install-dir=$(dirname "$(g++ -print-libgcc-file-name)")" \
    --extra-arg="--sysroot=$(g++ -print-sysroot)" --extra-arg="-idirafter$CONDA_PREFIX/include"
}

if [[ $mode == format ]]; then
  check '\.(cc|h)$' "$linters/clang-format" -i
  check '\.pyi?$' "$linters/ruff" check --quiet --select I --fix
  check '\.pyi?$' "$linters/ruff" format --quiet
  check '^proto/' buf_format
else
  check '\.(cc|h)$' "$linters/clang-format" --dry-run --Werror
  check '\.pyi?$' "$linters/ruff" format --quiet --diff
  check '\.pyi?$' "$linters/ruff" check --quiet
  check '^(bench|examples|python|tools)/.*\.pyi?$' "$linters/mypy" --python-executable "$(type -P python)"
  check '^proto/' buf_lint
  check '(\.sh|\.sbatch|^dev|^\.ci/run)$' "$linters/shellcheck" --external-sources
  check '\.cc$' clang_tidy
fi

if ((${#failed[@]} > 0)); then
  echo "dev: these checks failed: ${failed[*]}" >&2
  exit 1
fi
