#!/usr/bin/env bash
# A training run under Slurm that saves before the time limit and requeues itself until it is done.
#
#   IMAGE=robostage-train.sif DATA_ROOT=/data/libero PI05_BASE=/models/pi05_base \
#       sbatch --nodes=2 scripts/train.sbatch CONFIG EXP [trainer flags...]
#
# Copy it, and change the #SBATCH lines for your site. It takes the variables of run_train_multinode.sh, and:
#   IMAGE         an Apptainer image of robostage-train. Without it, the checkout's .venv is used.
#   ROBOSTAGE     the checkout, where there is no IMAGE (the folder from which the job was submitted)
#   BIND          more paths for the container, with commas between, such as those in the trainer's flags
#   MAX_REQUEUES  (50)
#
#SBATCH --job-name=robostage
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

fail() {
    echo "Error: $*" >&2
    exit 2
}

[[ -n ${SLURM_JOB_ID:-} ]] || fail "this is a batch script. Submit it with: sbatch $0 CONFIG EXP [trainer flags...]"
(($# >= 2)) || fail "a config and a name for the run are needed: sbatch scripts/train.sbatch CONFIG EXP [trainer flags...]"

# Slurm sends USR1 to this shell alone. The trainers save on TERM, which srun would answer by killing them.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID" || true' USR1
# scancel and pre-emption signal the trainers too. Slurm itself decides whether such a job runs again.
cancelled=false
trap 'cancelled=true' TERM

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
mkdir -p -- "${PROJECT_ROOT:=$PWD}"
PROJECT_ROOT=$(realpath -- "$PROJECT_ROOT")
export PROJECT_ROOT WORKER_NUM=$SLURM_JOB_NUM_NODES NGPU=${NGPU:-${SLURM_GPUS_ON_NODE:-1}}
export MASTER_ADDR=${MASTER_ADDR:-${nodes[0]}} PORT=${PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# A requeue keeps the job's id, so --overwrite deletes only once.
export ROBOSTAGE_LAUNCH_ID=slurm-$SLURM_JOB_ID

checkout=${ROBOSTAGE:-$SLURM_SUBMIT_DIR} # Slurm runs a copy of this script, so its own path says nothing
if [[ -z ${ENV_FILE:-} && -f $checkout/scripts/multinode.env ]]; then
    export ENV_FILE=$checkout/scripts/multinode.env
fi
if [[ -n ${IMAGE:-} ]]; then
    [[ -e $IMAGE ]] || fail "IMAGE is $IMAGE, which does not exist. docs/containers.md says how to make it."
    # The image is read-only, and keeps compiled kernels under /home/robostage/.cache.
    mkdir -p "$PROJECT_ROOT/.cache"
    launcher=(apptainer exec --pwd "$PWD" --bind "$PWD,$PROJECT_ROOT,$PROJECT_ROOT/.cache:/home/robostage/.cache")
    [[ ! -e /dev/nvidiactl ]] || launcher+=(--nv)
    for path in "${DATA_ROOT:-}" "${PI05_BASE:-}" "${ENV_FILE:-}"; do
        [[ ! -e $path ]] || launcher+=(--bind "$(realpath -- "$path"):$(realpath --no-symlinks -- "$path"):ro")
    done
    launcher+=(${BIND:+--bind "$BIND"} "$IMAGE" /opt/robostage/scripts/run_train_multinode.sh)
else
    launcher=("$checkout/scripts/run_train_multinode.sh")
    [[ -x ${launcher[0]} ]] || fail "$checkout is not a checkout of robostage. Set IMAGE, or ROBOSTAGE to the checkout."
fi

# srun does not inherit the job's cores. Without --propagate, the login node's limit on locked memory would apply.
srun --ntasks-per-node=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" --propagate=NONE \
    "${launcher[@]}" "job-$SLURM_JOB_ID" "$@" &
step=$!
# A trapped signal ends `wait` early, so wait until the step itself has gone.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?

if ((status != 0)) && $out_of_time && ! $cancelled; then
    ((${SLURM_RESTART_COUNT:-0} < ${MAX_REQUEUES:-50})) ||
        fail "the run is unfinished after ${SLURM_RESTART_COUNT:-0} requeues. Submit it again to resume."
    echo "The time limit is near. Requeueing job $SLURM_JOB_ID, which resumes from its last save."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
