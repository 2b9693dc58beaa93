#!/bin/bash
# Runs `dcnn sweep` as a job array, one run per index: every combination of recipe and grid values with
# seed 0, then with seed 1, and so on. `dcnn sweep ... --dry_run` lists the indices. See docs/experiments.md.
#   sbatch --array=0-5 slurm/sweep.sh cifar10_cnn cifar10_dcnn [dcnn sweep options]
#SBATCH --array=0-2
#SBATCH --job-name=sweep
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%A_%a.out
set -euo pipefail

# Slurm runs a copy of this script, so ask it where the checkout is. A busy controller may need a second try.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
query_job() { squeue --noheader --jobs "$job" "$@" || { sleep 5 && squeue --noheader --jobs "$job" "$@"; }; }
script=$(query_job --format %o) || true
PATH=$PATH:${script%/slurm/*.sh*}/.venv/bin

# dcnn requeues its job itself. In a container without a Slurm client it cannot, so this script does it:
# after preemption, and near the time limit, when dcnn creates this file.
export DCNN_REQUEUE_FILE=$PWD/.dcnn-requeue-$job
requeue_if_interrupted() {
    local pattern='^RUNNING +[0-9]'
    if rm "$DCNN_REQUEUE_FILE" 2>/dev/null; then pattern=^RUNNING; fi
    if [[ $(query_job --Format State,PreemptTime) =~ $pattern ]]; then scontrol requeue "$job"; fi
}
trap : TERM USR1

srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    dcnn sweep --trainer.accelerator gpu "$@" --index "$SLURM_ARRAY_TASK_ID" ||
    { status=$? && requeue_if_interrupted && exit "$status"; }
