#!/usr/bin/env bash
# This script lends a Slurm allocation to a coordinator that runs elsewhere:
#
#   LOCKSTEP_COORDINATOR=head:7411 LOCKSTEP_CREDENTIALS=~/credentials/worker sbatch workers.sbatch
#
# Submit it as often as you like. Running jobs grow as allocations begin, and shrink as they end.
#
#SBATCH --job-name=lockstep-workers
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --no-kill
# The workers drain before the time is up. Slurm may send the signal up to a minute early.
#SBATCH --signal=TERM@120
set -euo pipefail

: "${LOCKSTEP_COORDINATOR:?must be HOST:PORT}"
# srun would answer a SIGTERM by killing the workers, so this shell takes it instead.
trap : TERM
srun --kill-on-bad-exit=0 --wait=0 --no-kill --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  lockstep-worker --grace 110 --label "slurm-job=$SLURM_JOB_ID"
