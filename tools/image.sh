#!/usr/bin/env bash
# Builds the image of each named stage, unless it already holds these sources.
#   BASE_IMAGE, TORCH_BACKEND  build arguments; see docker/Dockerfile. An image keeps them until they are set again.
#   CA_BUNDLE                  certificates for a proxy, given to the build as a secret
#   BUILD_ARGS                 more flags for the engine's build command
set -euo pipefail
cd "$(dirname "$0")/.."

engine=$(tools/engine.sh)
[ "$engine" != local ] || { echo "Error: building images needs Docker or Podman, running, and RUNTIME other than local." >&2; exit 1; }

# Compose cannot ask who the user is, so it reads that from here.
user=$(tools/user.sh)
[ -e .env ] || printf 'HOST_UID=%s\nHOST_GID=%s\n' "${user%:*}" "${user#*:}" >.env 2>/dev/null || true

sources=$(sed -n 's/^!//p' .dockerignore | xargs -I PATH find PATH -type f ! -name '*.pyc' -exec cksum {} + | sort | cksum | tr ' ' -)
label() { "$engine" image inspect --format "{{index .Config.Labels \"robostage.$2\"}}" "robostage-$1" 2>/dev/null || true; }

# The Dockerfile needs BuildKit. Docker has it behind this variable up to version 22, and in the buildx plugin since.
require_buildkit() {
  [ "$engine" = docker ] || return 0
  export DOCKER_BUILDKIT=1
  [[ "$(docker build --help 2>&1)" != *--secret* ]] || return 0
  echo "Error: this Docker has no BuildKit, which building the images needs. Install its buildx plugin: the package" \
    "docker-buildx on Ubuntu and Debian, or docker-buildx-plugin from Docker's own repository. Or use RUNTIME=local." >&2
  exit 1
}

for stage in "$@"; do
  built_base=$(label "$stage" base) built_backend=$(label "$stage" torch-backend)
  base=${BASE_IMAGE:-${built_base:-docker.io/library/debian:trixie-slim}}
  backend=$(tools/torch_backend.sh "$built_backend")
  [ "$(label "$stage" sources) $built_base $built_backend" != "$sources $base $backend" ] || continue
  require_buildkit
  echo "Building robostage-$stage with $engine." >&2
  read -ra flags <<<"${BUILD_ARGS:-}"
  [ -z "${CA_BUNDLE:-}" ] || flags+=(--secret "id=ca_bundle,src=$CA_BUNDLE")
  "$engine" build --file docker/Dockerfile --target "$stage" --tag "robostage-$stage" \
    --build-arg "BASE_IMAGE=$base" --build-arg "TORCH_BACKEND=$backend" \
    --label "robostage.sources=$sources" --label "robostage.base=$base" --label "robostage.torch-backend=$backend" \
    ${flags[@]+"${flags[@]}"} . >&2
done
