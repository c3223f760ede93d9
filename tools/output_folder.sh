#!/usr/bin/env bash
# output_folder.sh PARENT DATASET: prints the folder under PARENT for what is made from DATASET. It has the dataset's
# last name, or that with -2, -3... where another dataset's output has the name already.
set -euo pipefail

parent=$1 dataset=$2
first=$parent/$(basename -- "$dataset")

# The sources that an output's manifest records, one a line. For pairs, only the first pool names the folder.
sources_of() {
  local path lines='1,$'
  [ "${parent##*/}" != pbrl ] || lines=1
  [ -f "$1/manifest.json" ] || return 0
  sed -n 's/^ *"path": "\(.*\)",\{0,1\}$/\1/p' "$1/manifest.json" | sed -n "s/\\\\\"/\"/g; ${lines}p" |
    while IFS= read -r path; do LC_ALL=C.UTF-8 printf '%b\n' "$path"; done
}

made_from_dataset() {
  local path
  while IFS= read -r path; do
    while [[ $path == /?* ]]; do # a suite lies inside the folder that was named
      [ ! "$path" -ef "$dataset" ] || return 0
      path=${path%/*}
    done
  done < <(sources_of "$1")
  return 1
}

# A source that is gone may be this dataset, moved, and the stage compares their contents. But Compose mounts one
# dataset at a time, so there the others are never in sight.
taken() {
  local path
  while IFS= read -r path; do
    [[ -e $path || (-n ${ROBOSTAGE_IMAGE:-} && $path == /inputs/*) ]] && return 0
  done < <(sources_of "$1")
  return 1
}

for folder in "$first" "$first"-[0-9]*; do
  if made_from_dataset "$folder"; then echo "$folder" && exit; fi
done
folder=$first number=1
while taken "$folder"; do folder=$first-$((++number)); done
[ "$folder" = "$first" ] || echo "$first was made from another dataset of this name, so this one goes to $folder." >&2
echo "$folder"
