#!/bin/bash
# sbatch examples/convert.sbatch SOURCE DEST [OPTIONS]
# The last part to finish writes the manifest. After a failure, submit it again: all of it,
# or single parts with --array=3,7. For another number of parts, set PARTS and --array together.
#SBATCH --array=1-16
#SBATCH --cpus-per-task=32
#SBATCH --mem-per-cpu=1G
#SBATCH --time=12:00:00
#SBATCH --requeue
set -euo pipefail

shardify convert "$@" --part "$SLURM_ARRAY_TASK_ID/${PARTS:-16}" \
    --workers "$SLURM_CPUS_PER_TASK"
