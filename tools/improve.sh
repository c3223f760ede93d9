#!/usr/bin/env bash
# improve.sh FOLDER FLAGS...: runs the commands that `robostage train improve` names, each in its own stage, until it
# names none. Every one of them resumes, so this may be killed at any moment.
set -euo pipefail
cd -P "$(dirname "$0")/.."

root=$1
shift
case "$root" in \~/*) root=$HOME/${root:2} ;; esac
child="" stopped=""
# A step saves before it stops, so this passes the signal on and waits.
trap 'stopped=1; [ -z "$child" ] || kill -TERM "$child" 2>/dev/null || true' INT TERM

run() {
  local status=0
  tools/run.sh "$@" &
  child=$!
  wait "$child" || status=$?
  while kill -0 "$child" 2>/dev/null; do wait "$child" || true; done
  child=""
  if [ -n "$stopped" ]; then echo "Stopped. The same command continues." >&2 && exit 143; fi
  [ "$status" = 0 ] || exit "$status"
}

finished=" "
while :; do
  run train robostage train improve "$@" --project-root "$root" --steps-file .steps
  mapfile -d '' words <"$root/.steps"
  [ "${#words[@]}" != 0 ] || exit 0
  step=()
  for word in "${words[@]}"; do
    if [ -n "$word" ]; then step+=("$word") && continue; fi
    case "$finished" in *" ${step[0]} "*)
      echo "Error: the step ${step[0]} ended well, but its output is not in $root. Check the flags given to it." >&2
      exit 1 ;;
    esac
    printf '\n== %s\n' "${step[0]}" >&2
    run "${step[@]:1}"
    finished+="${step[0]} "
    step=()
  done
done
