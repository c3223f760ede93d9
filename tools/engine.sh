#!/usr/bin/env bash
# Prints where stages run, from RUNTIME: docker, podman or local.
set -euo pipefail

answers() { "$1" info >/dev/null 2>&1; }

case "${RUNTIME:-auto}" in
  local) echo local && exit ;;
  auto | docker) engines="docker podman" ;;
  podman) engines=podman ;;
  *) echo "Error: RUNTIME=$RUNTIME is not known. Use auto, docker, podman or local." >&2 && exit 2 ;;
esac
for engine in $engines; do
  if answers "$engine"; then echo "$engine" && exit; fi
done
if [ "${RUNTIME:-auto}" != auto ]; then
  echo "Error: no container engine answers (tried: $engines). Start one, or use RUNTIME=local." >&2 && exit 1
fi
echo local
