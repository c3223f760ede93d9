#!/usr/bin/env bash
# Succeeds if the simulator can draw. If it cannot, installs OSMesa where that needs no password, else says how.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

can_render() { .venv/bin/python -c 'from robostage.sim import check_renderer; check_renderer()' >/dev/null 2>&1; }

can_render && exit 0
as_root=(env DEBIAN_FRONTEND=noninteractive)
[ "$(id -u)" = 0 ] || as_root=(sudo -n "${as_root[@]}")
if command -v apt-get >/dev/null && "${as_root[@]}" true 2>/dev/null; then
  echo "Installing libosmesa6, which the simulator draws with." >&2
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -y -qq --no-install-recommends libosmesa6 libgl1 >/dev/null && can_render && exit 0
fi
echo "The simulator has no renderer. On Debian or Ubuntu, run: sudo apt-get install libosmesa6 libgl1" >&2
exit 1
