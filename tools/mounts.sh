# shellcheck shell=bash
# Sourced by run.sh. `mount_arguments UID:GID WORD...` fills `mounts` so that each path in a command means the same
# inside the container: outputs can be written, and everything else is read-only.

mounts=()
mounted=$'\n'
writes_labels=${writes_labels:-false}

bind() { # SOURCE TARGET [,readonly]
  case "$mounted" in *$'\n'"$2"$'\n'*) return ;; esac
  case "$2" in
    / | /bin | /dev | /etc | /home | /lib | /opt | /proc | /sys | /usr | /var)
      echo "Error: $2 cannot be mounted over the container's own. Name a folder inside it, or use RUNTIME=local." >&2
      exit 2 ;;
  esac
  mounted+=$2$'\n'
  # The value is a CSV record, so quotes let a path hold commas.
  mounts+=(--mount "type=bind,\"source=${1//\"/\"\"}\",\"target=${2//\"/\"\"}\"${3:-}")
}

# The path where it really lies, and also where it was named if a link outside the checkout leads there.
bind_path() { # PATH [,readonly]
  local real named
  real=$(realpath -- "$1")
  named=$(realpath --no-symlinks -- "$1" 2>/dev/null || echo "$real")
  case "$real/${2:-}" in "$PWD"/*,readonly) ;; *) bind "$real" "$real" "${2:-}" ;; esac
  case "$named" in "$PWD" | "$PWD"/*) ;; *) bind "$real" "$named" "${2:-}" ;; esac
}

bind_input() {
  local target labels
  labels=$(realpath --no-symlinks -- "$1" 2>/dev/null || echo "$1").labels.json
  # Labels are replaced by a rename, which needs their folder.
  if [ -f "$labels" ] && $writes_labels; then bind_path "$(dirname -- "$labels")"; fi
  if [ -f "$labels" ] && ! $writes_labels; then bind_path "$labels" ,readonly; fi
  bind_path "$1" ,readonly
  case "$1" in *.hdf5 | *.h5 | *.zarr | *.zarr/ | *.zip)
    [ ! -d "$(dirname -- "$1")/videos" ] || bind_path "$(dirname -- "$1")/videos" ,readonly ;;
  esac
  # Links out of the folder, as in a Hugging Face snapshot, whose files all point to ../../blobs.
  while IFS= read -r target; do
    [ ! -d "$target" ] || bind_path "$target" ,readonly
  done < <(find "$(realpath -- "$1")" -name '.?*' -prune -o -type l -exec realpath -- {} + 2>/dev/null |
    while IFS= read -r target; do if [ -d "$target" ]; then echo "$target"; else echo "${target%/*}"; fi; done | sort -u)
}

# Folders that root makes on someone's behalf, as under sudo, are theirs.
make_output() { # PATH OWNER
  [ ! -d "$1" ] || return 0
  make_output "$(dirname -- "$1")" "$2"
  mkdir -p -- "$1"
  [ "$(id -u)" != 0 ] || chown -- "$2" "$1"
}

mount_arguments() {
  local owner=$1
  shift
  local word flag="" inputs=()
  for word in "$@"; do
    case "$word" in --extra[-_]train[-_]arg=*) word=${word#*=} ;; esac
    case "$word" in --*=*) flag=${word%%=*} word=${word#*=} ;; --*) flag=$word && continue ;; esac
    case "${flag//_/-}" in --out | --picture) case "$word" in *.html | *.png | *.jpg) word=$(dirname -- "$word") ;; esac ;; esac
    if $writes_labels && [ "$flag" = --labels ]; then flag=--output-dir word=$(dirname -- "$word"); fi
    case "${flag//_/-}" in
      --output-dir | --project-root | --meta-dir | --log-dir | --cache-dir | --out | --picture)
        make_output "$word" "$owner"
        bind_path "$word" ;;
      --rollouts | --trials | --progress | --pairs.folders | --pairs.datasets | --rollouts.*) # lists, with commas between
        while IFS= read -r -d , word; do [ ! -e "$word" ] || inputs+=("$word"); done <<<"$word," ;;
      ?*) [ ! -e "$word" ] || inputs+=("$word") ;;
    esac
    flag=""
  done
  if [ -n "${ROBOSTAGE_LABELS:-}" ] && $writes_labels; then
    make_output "$ROBOSTAGE_LABELS" "$owner"
    bind_path "$ROBOSTAGE_LABELS"
  elif [ -d "${ROBOSTAGE_LABELS:-}" ]; then
    inputs+=("$ROBOSTAGE_LABELS")
  fi
  # Preprocessing looks here when no VAE is named.
  [ ! -e checkpoints/svd ] || inputs+=(checkpoints/svd)
  for word in ${inputs[@]+"${inputs[@]}"}; do bind_input "$word"; done
  bind "$PWD" "$PWD" ,readonly
}
