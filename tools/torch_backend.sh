#!/usr/bin/env bash
# torch_backend.sh [INSTALLED]: prints the build of torch to install. TORCH_BACKEND decides if it is set. Otherwise the
# driver and the cards do, except that an earlier choice other than the default stays while it can run the cards.
#
# torch 2.11 has kernels for compute capabilities 5.0 to 9.0 in cu126, and from 7.5 up in cu128 and in its default build,
# which is CUDA 13 (RELEASE.md in pytorch). CUDA 13 needs driver 580. robostage.core.doctor.gpu follows the same rule.
set -euo pipefail

[ -z "${TORCH_BACKEND:-}" ] || { echo "$TORCH_BACKEND" && exit; }
installed=${1:-default}

query() { nvidia-smi --query-gpu="$1" --format=csv,noheader 2>/dev/null | grep -E '^[0-9]+\.[0-9]' || true; }
driver=$(query driver_version | sed -n '1s/\..*//p')
[ -n "$driver" ] || { echo "$installed" && exit; } # as on a login node, which says nothing about the others
capabilities=$(query compute_cap | tr -d . | sort -n)
oldest=${capabilities%%$'\n'*} newest=${capabilities##*$'\n'}

runs_the_cards() {
  case "$1" in
    cu126) [ "${newest:-80}" -lt 100 ] ;;
    cu128 | cu13*) [ "${oldest:-80}" -ge 75 ] ;;
  esac
}

if [ "$installed" != default ] && runs_the_cards "$installed"; then
  chosen=$installed
elif [ "$driver" -lt 525 ]; then
  echo "Warning: driver $driver runs no CUDA build of this torch, so the GPUs will not be used. Upgrade it to 525 or newer." >&2
  chosen=$installed
elif ! runs_the_cards cu128; then
  chosen=cu126
elif [ "$driver" -ge 580 ]; then
  chosen=default
elif runs_the_cards cu126; then
  chosen=cu126
else
  chosen=cu128
fi
[ "$chosen" = "$installed" ] || echo "Choosing torch's $chosen build for driver $driver and these GPUs. TORCH_BACKEND overrides this." >&2
echo "$chosen"
