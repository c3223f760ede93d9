#!/usr/bin/env bash
# gpu_check.sh FLAGS...: runs benchmarks/gpu_check in .venv, or else in any Python that has torch, with no network.
# gpu_check.sh --download-wheels [NAME...]: fetches pinned packages into .wheels, for a machine that lacks them.
#   PYTHON  an interpreter to use
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
wheels=$root/.wheels

fail() { echo "Error: $*" >&2; exit 1; }

# The wheels are for Python 3.12 on x86-64 Linux. With no names, they are for every pin but torch and its own libraries.
download_wheels() {
  local pins=$root/requirements/pins.txt wanted=() name minor pin
  local flags=(--quiet --no-deps --only-binary=:all: --python-version 3.12 --platform manylinux2014_x86_64)
  for minor in {5..35}; do flags+=(--platform "manylinux_2_${minor}_x86_64"); done
  for name in "$@"; do
    pin=$(grep -i -m 1 "^${name//_/-}==" "$pins") || fail "requirements/pins.txt has no package named $name."
    wanted+=("$pin")
  done
  [ $# != 0 ] || mapfile -t wanted < <(grep -Ev '^(torch|torchvision|triton|cuda-.*|nvidia-.*)==' "$pins")
  rm -rf "$wheels"
  for pin in "${wanted[@]}"; do
    "${PYTHON:-python3}" -m pip download "${flags[@]}" --dest "$wheels" "$pin" ||
      if [ $# = 0 ]; then echo "Leaving out $pin." >&2; else fail "pip could not download a wheel of $pin."; fi
  done
  du -sh "$wheels"
}

has_torch() {
  "$1" -c 'import importlib.util, sys; sys.exit(sys.version_info < (3, 12) or not importlib.util.find_spec("torch"))' 2>/dev/null
}

if [ "${1:-}" = --download-wheels ]; then
  download_wheels "${@:2}"
  exit
fi

python=$root/.venv/bin/python
if [ -n "${PYTHON:-}" ] && has_torch "$PYTHON"; then
  python=$PYTHON
elif [ -e "$root/.venv/installed" ] && has_torch "$python"; then
  :
elif has_torch python3; then
  python=python3
else
  "$root/tools/setup.sh"
fi

carried=$(mktemp -d)
trap 'rm -rf "$carried"' EXIT
paths=("$root" "$root"/packages/*/src "$carried" ${PYTHONPATH:+"$PYTHONPATH"})
PYTHONPATH=$(IFS=: && echo "${paths[*]}")
export PYTHONPATH

# A wheel is a zip of what goes on the path, so installing one needs no pip.
"$python" - "$wheels" "$carried" <<'EOF'
import importlib.metadata, importlib.util, pathlib, sys, zipfile

for wheel in sorted(pathlib.Path(sys.argv[1]).glob("*.whl")):
    name, version = wheel.name.split("-")[:2]
    if version not in (each.version for each in importlib.metadata.distributions(name=name)):
        print(f"Using {wheel.name}", file=sys.stderr)
        zipfile.ZipFile(wheel).extractall(sys.argv[2])
importlib.invalidate_caches()
if missing := " ".join(name for name in ("click", "numpy", "psutil") if not importlib.util.find_spec(name)):
    sys.exit(f"Error: no part can run without {missing}. With a network, run: tools/gpu_check.sh --download-wheels")
EOF

# In the background, so that a signal to this script is passed on at once and the table is still printed.
"$python" -m benchmarks.gpu_check "$@" &
check=$!
trap 'kill "$check"; wait "$check"' INT TERM HUP
wait "$check"
