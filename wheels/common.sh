# shellcheck shell=bash
# Shared by `build` and `test`: a temporary copy of the source, and toolchains that are cached between runs.
set -euo pipefail

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
cache=$(realpath -m "${EDGEINFER_WHEEL_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/edgeinfer-wheels}")
# The compiler is pinned because the speed of the kernels depends on it.
ZIG=0.17.1
unset PYTHONPATH PYTHONHOME
export PYTHONNOUSERSITE=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

fail() {
  echo "$0: $*" >&2
  exit 1
}

need() {
  command -v "$1" >/dev/null || fail "$1 is missing; install $2"
}

# Prints the comment at the top of the running script.
usage() {
  sed -n '2,/^[^#]/s/^# \?//p' "$0"
}

# Creates the temporary directory $work, with the files that git does not ignore in $work/source.
prepare() {
  [[ $(uname -sm) == "Linux x86_64" ]] || fail "this runs on x86-64 Linux only"
  need git "it with: apt install git"
  need micromamba "it as its manual at mamba.readthedocs.io says"
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  mkdir -p "$work/source" "$cache"
  git -C "$root" ls-files -z --cached --others --exclude-standard |
    tar -C "$root" --null --files-from=- --ignore-failed-read --warning=no-failed-read -c | tar -C "$work/source" -x
}

# once NAME COMMAND...: prints the directory $cache/NAME, which `COMMAND... DIRECTORY` fills on first use.
once() {
  local directory=$cache/$1
  (
    flock 9
    [[ -e $directory/.complete ]] && exit
    echo "Setting up $directory"
    rm -rf "$directory"
    "${@:2}" "$directory" && touch "$directory/.complete"
  ) >&2 9>"$directory.lock" || fail "could not set up $directory"
  echo "$directory"
}

# from_conda PLATFORM PACKAGE DIRECTORY
from_conda() {
  micromamba create --yes --quiet --root-prefix "$cache/mamba" --override-channels --channel conda-forge \
    --platform "$1" --prefix "$3" "$2"
}

# cpython ARCH VERSION: prints the prefix of that CPython.
cpython() {
  once "python-$2-$1" from_conda "linux-${1/x86_64/64}" "python=$2"
}

install_tools() {
  from_conda linux-64 python=3.11 "$1" &&
    "$1/bin/python" -m pip install --quiet "ziglang==$ZIG" auditwheel patchelf wheel
}

# Sets $tools, the directory of the packaging tools, and $zig, the cross compiler.
find_tools() {
  tools=$(once "tools-$ZIG" install_tools)
  zig=$("$tools/bin/python" -c 'import ziglang; print(ziglang.__path__[0])')/zig
  export ZIG_GLOBAL_CACHE_DIR=$cache/zig ZIG_LOCAL_CACHE_DIR=$work/zig
}
