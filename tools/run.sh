#!/usr/bin/env bash
# run.sh STAGE COMMAND...: runs a command in the stage's container or in .venv, setting up whichever it needs.
#   RUNTIME             see engine.sh
#   HOST_UID, HOST_GID  see user.sh
#   SHM_SIZE            its shared memory
#   CACHE_VOLUME        where it keeps downloaded models
#   RUN_ARGS            more flags for the engine's run command
set -euo pipefail
cd -P "$(dirname "$0")/.."

stage=$1
shift
command=()
for word in "$@"; do
  # Make's quoting keeps the shell from doing this.
  case "$word" in \~/*) word=$HOME/${word:2} ;; esac
  command+=("$word")
done

[ -z "${ROBOSTAGE_IMAGE:-}" ] || exec "${command[@]}" # already in a container, as under Compose

engine=$(tools/engine.sh)
if [ "$engine" = local ]; then
  tools/setup.sh --if-needed
  echo "Running locally, in .venv: ${command[*]:0:3}" >&2
  PATH=$PWD/.venv/bin:$PATH exec "${command[@]}"
fi

tools/image.sh "$stage"
# shellcheck source=tools/mounts.sh
source tools/mounts.sh
user=$(tools/user.sh)
mount_arguments "$user" "${command[@]}"

flags=(--rm --init --workdir "$PWD" --shm-size "${SHM_SIZE:-16g}" --stop-timeout 900 --security-opt label=disable)
cache=${CACHE_VOLUME:-robostage-cache}
# Compose shares this volume, and warns at every run unless it has these labels. A path names no volume.
[[ "$cache" == */* ]] || "$engine" volume inspect "$cache" >/dev/null 2>&1 ||
  "$engine" volume create --label com.docker.compose.project=robostage --label com.docker.compose.volume=cache "$cache" >/dev/null
flags+=(--volume "$cache:/home/robostage/.cache")
[ ! -t 0 ] || [ ! -t 1 ] || flags+=(--interactive --tty)

if [ "$engine" = podman ]; then
  [ "$(id -u)" = 0 ] || flags+=(--userns keep-id --group-add keep-groups)
elif [[ "$(docker info --format '{{.SecurityOptions}}')" == *rootless* ]]; then
  user=0:0 # which is you, outside
else
  for group in $(id -G); do flags+=(--group-add "$group"); done # a lab's data is often readable by a group alone
fi
flags+=(--user "$user")

gpus="no GPU"
if nvidia-smi -L >/dev/null 2>&1; then
  gpus="all GPUs"
  if [ "$engine" = docker ]; then flags+=(--gpus all); else flags+=(--device nvidia.com/gpu=all); fi
fi

# By name, so that no token's value is ever on a command line.
for name in $(compgen -e); do
  case "$name" in
    HF_HUB_CACHE | WANDB_*_DIR | WANDB_DIR | WANDB_API_KEY_FILE) ;; # paths outside the container
    HF_TOKEN | HF_ENDPOINT | HF_HUB_* | WANDB_* | NCCL_* | CUDA_VISIBLE_DEVICES | OMP_NUM_THREADS | MUJOCO_GL | \
      ROBOSTAGE_TRACEBACK | HTTP_PROXY | HTTPS_PROXY | NO_PROXY | http_proxy | https_proxy | no_proxy) flags+=(--env "$name") ;;
  esac
done
if [ -n "${CA_BUNDLE:-}" ]; then
  bind "$(realpath -- "$CA_BUNDLE")" /etc/ssl/certs/ca-certificates.crt ,readonly
fi

read -ra extra <<<"${RUN_ARGS:-}"
echo "Running in the container robostage-$stage, with $engine and $gpus: ${command[*]:0:3}" >&2
exec "$engine" run "${flags[@]}" "${mounts[@]}" ${extra[@]+"${extra[@]}"} "robostage-$stage" "${command[@]}"
