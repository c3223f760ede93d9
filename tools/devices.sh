# shellcheck shell=bash
# Sourced by run.sh. `device_arguments ENGINE IMAGE ROOTLESS` fills `devices` with the flags that hand a container the
# GPUs and the InfiniBand adapters, and `gpus` with words for what it gets. It fails if the engine cannot pass the GPUs.

devices=()
# shellcheck disable=SC2034 # run.sh prints it
gpus="no GPU"
toolkit_remedy="Install the NVIDIA Container Toolkit. Then, for Docker, run \`sudo nvidia-ctk runtime configure \
--runtime=docker\` and restart it; for Podman, \`sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml\`. \
RUNTIME=local uses the GPUs with no container, and an empty CUDA_VISIBLE_DEVICES uses the container with no GPU."

infiniband_arguments() { # ENGINE ROOTLESS
  local folder=${INFINIBAND_DEVICES-/dev/infiniband} limit=memlock=-1:-1
  [ -d "$folder" ] && [ -n "$(ls -A -- "$folder")" ] || return 0
  # NCCL pins its buffers, and an engine's default limit is a few megabytes. Only a root daemon can exceed our own.
  ulimit -l unlimited 2>/dev/null || ulimit -Sl hard
  if [ "$1" = podman ]; then
    limit=host # naming one limit would discard those in containers.conf
  elif "$2" && [ "$(ulimit -l)" != unlimited ]; then
    limit=memlock=$(($(ulimit -l) * 1024))
  fi
  devices+=(--device "$folder:/dev/infiniband" --ulimit "$limit")
}

device_arguments() {
  local request=(--gpus all) refusal
  infiniband_arguments "$1" "$3"
  [ -n "${CUDA_VISIBLE_DEVICES-all}" ] && nvidia-smi -L >/dev/null 2>&1 || return 0
  [ "$1" = docker ] || request=(--device nvidia.com/gpu=all)
  # If no container starts at all, the GPUs are not the cause, and the real run will show what is.
  if ! refusal=$("$1" run --rm "${request[@]}" "$2" true 2>&1) && "$1" run --rm "$2" true >/dev/null 2>&1; then
    printf '%s\n' "This machine has GPUs, but $1 cannot give them to a container. It says: ${refusal%%$'\n'*}" "$toolkit_remedy" >&2
    return 1
  fi
  devices+=("${request[@]}")
  # shellcheck disable=SC2034
  gpus="all GPUs"
}
