#!/usr/bin/env bash
# run.sh STAGE COMMAND...: runs a command in the stage's container or in .venv, setting up whichever it needs.
#   RUNTIME             see engine.sh
#   HOST_UID, HOST_GID  see user.sh
#   SHM_SIZE            its shared memory
#   CACHE_VOLUME        where it keeps downloaded models
#   INFINIBAND_DEVICES  the folder of InfiniBand devices to pass (/dev/infiniband), or empty for none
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
writes_labels=false
[ "${command[*]:0:2}" != "robostage review" ] || writes_labels=true
# shellcheck source=tools/mounts.sh
source tools/mounts.sh
user=$(tools/user.sh)
mount_arguments "$user" "${command[@]}"
[ ! -d "${LIBERO_ASSETS:-}" ] || bind_input "$LIBERO_ASSETS"

flags=(--rm --init --workdir "$PWD" --shm-size "${SHM_SIZE:-16g}" --stop-timeout 900 --security-opt label=disable)
cache=${CACHE_VOLUME:-robostage-cache}
# Compose shares this volume, and warns at every run unless it has these labels. A path names no volume.
[[ "$cache" == */* ]] || "$engine" volume inspect "$cache" >/dev/null 2>&1 ||
  "$engine" volume create --label com.docker.compose.project=robostage --label com.docker.compose.volume=cache "$cache" >/dev/null
flags+=(--volume "$cache:/home/robostage/.cache")
[ ! -t 0 ] || [ ! -t 1 ] || flags+=(--interactive --tty)
if $writes_labels && [[ ! "${RUN_ARGS:-}" =~ --net(work)?[=\ ]host ]]; then
  port=8765
  [[ ! " ${command[*]} " =~ \ --port[=\ ]([0-9]+)\  ]] || port=${BASH_REMATCH[1]}
  flags+=(--publish "127.0.0.1:$port:$port" --env "ROBOSTAGE_PUBLISHED_PORT=$port")
fi

rootless=false
if [ "$engine" = podman ]; then
  [ "$(id -u)" = 0 ] || flags+=(--userns keep-id --group-add keep-groups)
elif [[ "$(docker info --format '{{.SecurityOptions}}')" == *rootless* ]]; then
  rootless=true user=0:0 # which is you, outside
else
  for group in $(id -G); do flags+=(--group-add "$group"); done # a lab's data is often readable by a group alone
fi
flags+=(--user "$user")

# shellcheck source=tools/devices.sh
source tools/devices.sh
# The doctor goes on, to report the rest. Any other stage would crawl on the CPU of a machine that is paid for its GPUs.
device_arguments "$engine" "robostage-$stage" "$rootless" || [ "${command[*]:0:2}" = "robostage doctor" ] || $writes_labels || exit 1
flags+=(${devices[@]+"${devices[@]}"})

# By name, so that no token's value is ever on a command line.
for name in $(compgen -e); do
  case "$name" in
    HF_HUB_CACHE | WANDB_API_KEY_FILE | TORCH_HOME | ROBOSTAGE_CACHE | *_DIR) ;; # paths outside the container
    TORCH_BACKEND) ;; # the image's own says what it holds
    HF_TOKEN | HF_ENDPOINT | HF_HUB_* | WANDB_* | ROBOSTAGE_* | LIBERO_ASSETS | MUJOCO_GL | MUJOCO_EGL_DEVICE_ID | \
      NCCL_* | GLOO_* | TORCH_* | TORCHDYNAMO_* | TORCHINDUCTOR_* | PYTORCH_* | OMP_NUM_THREADS | \
      CUDA_VISIBLE_DEVICES | CUDA_DEVICE_ORDER | CUDA_LAUNCH_BLOCKING | \
      HTTP_PROXY | HTTPS_PROXY | NO_PROXY | http_proxy | https_proxy | no_proxy) flags+=(--env "$name") ;;
  esac
done
if [ -n "${CA_BUNDLE:-}" ]; then
  bind "$(realpath -- "$CA_BUNDLE")" /etc/ssl/certs/ca-certificates.crt ,readonly
fi

read -ra extra <<<"${RUN_ARGS:-}"
echo "Running in the container robostage-$stage, with $engine and $gpus: ${command[*]:0:3}" >&2
exec "$engine" run "${flags[@]}" "${mounts[@]}" ${extra[@]+"${extra[@]}"} "robostage-$stage" "${command[@]}"
