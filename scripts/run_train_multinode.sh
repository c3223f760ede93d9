#!/usr/bin/env bash
set -euo pipefail
umask 007

usage() {
    cat <<'TEXT'
Usage: run_train_multinode.sh NAME CONFIG EXP [trainer flags...]

Run the same command on every node. NAME names the job, CONFIG is a training config and EXP names the run.
Trainer flags win over the defaults. A restart, or the same command again, resumes the run.

  DATA_ROOT      the dataset (required)
  PI05_BASE      the base weights
  WORKER_NUM     nodes (1)
  NGPU           processes on each node (8)
  MASTER_ADDR    the first node (required with several nodes)
  PORT           its rendezvous port (1106)
  IS_HOST        1 on the node that MASTER_ADDR leads to, if that is a proxy or a service (worked out)
  NODE_ADDR      the address at which the others reach this node (its host name)
  LOG_RANK       the local ranks shown on the console, with commas (0)
  SPEEDS         speeds for training and held-out loss (0.75 1 1.25 1.5)
  ASSET_ID       the statistics (online_sliding_speed_embed_0p75_1p0_1p25_1p5_pi05)
  PROJECT_ROOT   holds assets/, checkpoints/ and logs/, on a disk that all nodes share (.)
  MAX_RESTARTS   (3)
  LAUNCHER       torchrun, or dlrover, which needs DLROVER_MASTER_ADDR and, on several nodes, NODE_RANK (torchrun)
  PYTHON         the interpreter that has robostage-train (the checkout's .venv, else python3)
  ENV_FILE       the site's settings (scripts/multinode.env, if it exists; see multinode.env.example)
  DRY_RUN=1      print the command and stop
TEXT
}

fail() {
    echo "Error: $*" >&2
    exit 2
}

if [[ ${1:-} == -h || ${1:-} == --help ]]; then
    usage
    exit 0
fi
if (($# < 3)) || [[ $1 == -* || $2 == -* || $3 == -* ]]; then
    usage >&2
    exit 2
fi
name=$1 config=$2 exp=$3
shift 3
[[ $name =~ ^[[:alnum:]_][[:alnum:]_.+=@-]*$ ]] || fail "NAME is '$name'. Use letters, digits, dots, dashes and underscores."

HOSTNAME=$(uname -n) # under srun, bash inherits the first node's
scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
env_file=${ENV_FILE:-$scripts/multinode.env}
if [[ -f $env_file ]]; then
    # Bash names the pipe in its messages, so they are caught and given the file's name.
    messages=$(mktemp)
    exec 3>&2
    show_messages() {
        local line
        while IFS= read -r line; do
            [[ ! $line =~ ^/dev/fd/[0-9]+(:.*) ]] || line=$env_file${BASH_REMATCH[1]}
            printf '%s\n' "$line" >&3
        done <"$messages"
        rm -f "$messages"
    }
    trap 'show_messages; echo "Error: $env_file could not be read. It is a bash script, with lines such as NAME=value." >&3; exit 2' EXIT
    set -a
    # A Windows editor's byte-order mark and carriage returns would become part of the names and values.
    # shellcheck source=/dev/null
    source <(sed $'1s/^\xef\xbb\xbf//; s/\r$//' "$env_file") 2>"$messages"
    set +a
    trap - EXIT
    show_messages
    exec 3>&-
elif [[ -n ${ENV_FILE:-} ]]; then
    fail "ENV_FILE is $ENV_FILE, which does not exist. Copy $scripts/multinode.env.example there."
fi

: "${WORKER_NUM:=1}" "${NGPU:=8}" "${PORT:=1106}" "${LOG_RANK:=0}" "${MAX_RESTARTS:=3}" "${PROJECT_ROOT:=.}"
: "${SPEEDS:=0.75 1 1.25 1.5}" "${ASSET_ID:=online_sliding_speed_embed_0p75_1p0_1p25_1p5_pi05}"
for variable in WORKER_NUM NGPU PORT; do
    [[ ${!variable} =~ ^[1-9][0-9]*$ ]] || fail "$variable is '${!variable}'. It must be a whole number above 0."
done
[[ -n ${DATA_ROOT:-} || " $* " == *" --data.repo"[-_]id[\ =]* ]] || fail "DATA_ROOT is not set. Set it to the dataset's folder."
[[ ${IS_HOST:-0} == [01] ]] || fail "IS_HOST is '$IS_HOST'. It must be 1 or 0."
if ((WORKER_NUM == 1)); then
    : "${MASTER_ADDR:=127.0.0.1}"
fi
if [[ ${MASTER_ADDR:-} == 127.0.0.1 || ${MASTER_ADDR:-} == localhost ]]; then
    : "${NODE_ADDR:=127.0.0.1}"
fi
if [[ -z ${PYTHON:-} ]]; then
    PYTHON=$scripts/../.venv/bin/python
    [[ -x $PYTHON ]] || PYTHON=python3
fi

export PYTORCH_CUDA_ALLOC_CONF=${PYTORCH_CUDA_ALLOC_CONF:-expandable_segments:True}
export TOKENIZERS_PARALLELISM=${TOKENIZERS_PARALLELISM:-false}
# With the rendezvous' own store, restarted workers find the addresses of the dead ones there.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=${TORCH_DISABLE_SHARE_RDZV_TCP_STORE:-1}
launch=$(date +%Y%m%d-%H%M%S)-$$
export ROBOSTAGE_LAUNCH_ID=${ROBOSTAGE_LAUNCH_ID:-$HOSTNAME-$launch}
logs=$PROJECT_ROOT/logs/$name/$HOSTNAME-$launch

# torch hosts the rendezvous only where MASTER_ADDR leads to the host name's own address. With an alias or a second
# interface, no node would, and all would wait. A machine can listen on any address that is its own.
master_is_an_alias_of_this_node() {
    "$PYTHON" - "$MASTER_ADDR" "$PORT" 2>/dev/null <<'PYTHON'
import contextlib, socket, sys

family, _, _, _, address = socket.getaddrinfo(sys.argv[1].strip("[]"), sys.argv[2])[0]
socket.create_server(address, family=family).close()
with contextlib.suppress(OSError):
    sys.exit(address[0] in {found[4][0] for found in socket.getaddrinfo(socket.gethostname(), None)})
PYTHON
}

rendezvous_seconds=10800
rendezvous=join_timeout=$rendezvous_seconds,read_timeout=$rendezvous_seconds
case ${LAUNCHER:-torchrun} in
torchrun)
    [[ -n ${MASTER_ADDR:-} ]] || fail "MASTER_ADDR is not set. Set it to the first node's name, the same on all $WORKER_NUM nodes."
    if [[ -z ${IS_HOST:-} && $MASTER_ADDR != 127.0.0.1 && $MASTER_ADDR != localhost ]]; then
        if [[ ${NODE_RANK:-} == 0 ]] || master_is_an_alias_of_this_node; then
            IS_HOST=1
        elif [[ $MASTER_ADDR != "$HOSTNAME" ]]; then
            echo "Waiting up to three hours for $MASTER_ADDR:$PORT. If no node answers there, set IS_HOST=1 on the first." >&2
        fi
    fi
    rendezvous+=${IS_HOST:+,is_host=$IS_HOST}
    launcher=("$PYTHON" -m robostage.train.training.torchrun --rdzv-backend=c10d "--rdzv-id=$name")
    launcher+=("--rdzv-endpoint=$MASTER_ADDR:$PORT" ${NODE_ADDR:+"--local-addr=$NODE_ADDR"})
    ;;
dlrover | dlrover-run)
    [[ -n ${DRY_RUN:-} ]] || command -v dlrover-run >/dev/null || fail "dlrover-run is not on PATH. Install DLRover, or unset LAUNCHER."
    # DLRover's nodes meet at its own master, and ignore MASTER_ADDR. Its --standalone, which would start one, fails
    # with this torch.
    launcher=(dlrover-run --network-check)
    if [[ ! ${DLROVER_MASTER_ADDR:-} =~ ^[^:]+:[0-9]+$ ]]; then
        fail "DLROVER_MASTER_ADDR is '${DLROVER_MASTER_ADDR:-}'. Set it to the HOST:PORT of DLRover's master, as its ElasticJob does, or unset LAUNCHER."
    elif ((WORKER_NUM > 1)) && [[ -z ${NODE_RANK:-}${WORKER_RANK:-} ]]; then
        fail "NODE_RANK is not set, so DLRover would take every node for the first. Number them from 0."
    fi
    ;;
*) fail "LAUNCHER is '$LAUNCHER'. Choose from: torchrun, dlrover." ;;
esac

command=(
    "${launcher[@]}" "--nnodes=$WORKER_NUM" "--nproc-per-node=$NGPU" "--max-restarts=$MAX_RESTARTS"
    "--rdzv-conf=$rendezvous"
    "--log-dir=$logs" --tee=3 "--local-ranks-filter=$LOG_RANK"
    -m -- robostage.core train run "$config" "--exp-name=$exp" "--project-root=$PROJECT_ROOT"
    ${DATA_ROOT:+"--data.repo-id=$DATA_ROOT"} ${PI05_BASE:+"--pytorch-weight-path=$PI05_BASE"}
    "--data.assets.asset-id=$ASSET_ID" --data.online-sliding-chunks "--data.online-sliding-speeds=$SPEEDS"
    "--eval-speed-set=$SPEEDS" --batch-size=512 --num-workers=8 --num-train-steps=30000 --save-interval=5000
    "$@"
)
if [[ -n ${DRY_RUN:-} ]]; then
    printf '%q ' "${command[@]}"
    echo
    exit 0
fi
if ((WORKER_NUM > 1)) && [[ -d /sys/class/infiniband ]]; then
    "$PYTHON" -c 'from robostage.core.doctor.infiniband import check_infiniband as check; print(*check())' >&2
fi
mkdir -p "$logs"
echo "This node's logs: $logs" >&2
exec "${command[@]}"
