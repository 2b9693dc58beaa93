#!/bin/bash
# Packs a data set on one node.
#   sbatch slurm/pack.sh SOURCE DEST [dcnn pack options]
#SBATCH --job-name=pack
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#SBATCH --output=%x-%j.out
set -euo pipefail

# Slurm runs a copy of this script, so ask it where the checkout is. A busy controller may need a second try.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
query_job() { squeue --noheader --jobs "$job" "$@" || { sleep 5 && squeue --noheader --jobs "$job" "$@"; }; }
script=$(query_job --format %o) || true
PATH=$PATH:${script%/slurm/*.sh*}/.venv/bin

exec srun --cpus-per-task "$SLURM_CPUS_PER_TASK" dcnn pack "$@"
