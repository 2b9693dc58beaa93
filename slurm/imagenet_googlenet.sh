#!/bin/bash
# Trains the recipe imagenet_googlenet. The same line continues the run. See docs/clusters.md.
#   IMAGENET=/path sbatch [sbatch options] slurm/imagenet_googlenet.sh [dcnn fit options]
#SBATCH --job-name=imagenet_googlenet
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.out
set -euo pipefail

# Slurm runs a copy of this script, so ask it where the checkout is.
script=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %o | head -n 1)
PATH=$PATH:${script%%/slurm/imagenet_googlenet.sh*}/.venv/bin

exec srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    dcnn fit imagenet_googlenet ${IMAGENET:+--data.path "$IMAGENET"} --trainer.accelerator gpu "$@"
