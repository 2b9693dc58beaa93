#!/bin/bash
# Evaluates one model or an ensemble, with the images divided among the GPUs.
#   sbatch slurm/evaluate.sh MODEL... [dcnn evaluate options]
#SBATCH --job-name=evaluate
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --mem=128G
#SBATCH --time=04:00:00
#SBATCH --output=%x-%j.out
set -euo pipefail

# Slurm runs a copy of this script, so ask it where the checkout is. A busy controller may need a second try.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
query_job() { squeue --noheader --jobs "$job" "$@" || { sleep 5 && squeue --noheader --jobs "$job" "$@"; }; }
script=$(query_job --format %o) || true
PATH=$PATH:${script%/slurm/*.sh*}/.venv/bin

exec srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" dcnn evaluate "$@"
