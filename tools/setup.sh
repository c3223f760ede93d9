#!/usr/bin/env bash
# Installs the whole workspace into .venv, at the pinned versions. Finds or fetches uv and Python 3.12 or 3.13.
#   --if-needed    do nothing if .venv is up to date
#   PYTHON         an interpreter to use
#   TORCH_BACKEND  default, cpu, cu126, cu128...: a build of torch, in place of the one that torch_backend.sh chooses
set -euo pipefail
cd "$(dirname "$0")/.."

if [ "${1:-}" = --if-needed ] && [ -e .venv/installed ] && [ -x .venv/bin/python ] &&
  [ -z "$(find requirements packages/*/pyproject.toml -type f -newer .venv/installed)" ]; then
  exit 0
fi

fail() { echo "Error: $*" >&2; exit 1; }

find_uv() {
  command -v uv && return
  if [ ! -x .tools/bin/uv ]; then
    echo "Installing uv into .tools" >&2
    python3 -m pip install --quiet --target .tools 'uv>=0.9' >&2 ||
      curl -fsSL https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=.tools/bin sh >&2 ||
      fail "uv is missing, and neither pip nor curl could fetch it. Install it (https://docs.astral.sh/uv), then retry."
  fi
  echo .tools/bin/uv
}

supported() { "$1" -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 12), (3, 13)))' 2>/dev/null; }

find_python() {
  local candidate
  if [ -n "${PYTHON:-}" ]; then
    supported "$PYTHON" || fail "PYTHON=$PYTHON is not Python 3.12 or 3.13. Name one that is, or leave it unset."
    echo "$PYTHON" && return
  fi
  # uv does not see pyenv's versions behind an inactive shim.
  for candidate in python3.12 python3.13 python3 "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/3.1[23]*/bin/python; do
    if supported "$candidate"; then "$candidate" -c 'import sys; print(sys.executable)' && return; fi
  done
  echo 3.12 # uv then downloads it
}

uv=$(find_uv)
if [ -n "${PYTHON:-}" ] || ! supported .venv/bin/python; then
  python=$(find_python)
  "$uv" venv --quiet --clear --python "$python" .venv ||
    fail "Python 3.12 or 3.13 was not found, and uv could not download it. Install one, then run: make setup PYTHON=/path/to/python"
fi

# The marker holds the build of torch, so that an update keeps it.
installed_backend=$(cat .venv/installed 2>/dev/null || echo default)
wanted_backend=$(tools/torch_backend.sh "$installed_backend")
pins=requirements/pins.txt
flags=(--quiet --python .venv/bin/python)
[ "$wanted_backend" = "$installed_backend" ] || flags+=(--reinstall-package torch --reinstall-package torchvision)
if [ "$wanted_backend" != default ]; then
  # Each build of torch brings its own CUDA libraries.
  pins=.venv/pins.txt
  grep -Ev '^(cuda-|nvidia-)' requirements/pins.txt >"$pins"
  flags+=(--torch-backend "$wanted_backend")
fi

echo "Installing into .venv. The first time takes a few minutes and about 8 GB." >&2
"$uv" pip install "${flags[@]}" -r requirements/dev.in --constraint "$pins" --override requirements/overrides.txt
echo "$wanted_backend" >.venv/installed
