#!/usr/bin/env bash
# Prints whom containers run as, as UID:GID: HOST_UID and HOST_GID, or else you, even under sudo.
set -euo pipefail

[ "$(id -u)" = 0 ] || unset SUDO_UID SUDO_GID
echo "${HOST_UID:-${SUDO_UID:-$(id -u)}}:${HOST_GID:-${SUDO_GID:-$(id -g)}}"
