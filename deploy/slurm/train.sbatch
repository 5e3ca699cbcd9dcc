#!/bin/bash
# Trains on every GPU of an allocation: sbatch train.sbatch train.py [ARGUMENTS]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
# Without this, a node's launcher and all its ranks may get one core.
#SBATCH --exclusive
#SBATCH --requeue
# Two minutes before the time limit, Slurm signals this shell and nothing else.
#SBATCH --signal=B:TERM@120
set -u

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export LAUNCHER_PID=/tmp/gpumemd-run-$SLURM_JOB_ID.pid

# A signal to the step would reach the ranks too, and on several nodes only live ranks can write
# the snapshot. So it goes to each node's launcher alone.
warn_launchers() {
  # shellcheck disable=SC2016 # Each node's shell expands it.
  srun --overlap sh -c 'kill -TERM "$(cat "$LAUNCHER_PID")"'
}
trap warn_launchers TERM

# shellcheck disable=SC2016
srun sh -c 'echo $$ >"$LAUNCHER_PID" && exec gpumemd-run "$@"' sh \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$SLURM_GPUS_ON_NODE" \
  --rdzv-backend=c10d --rdzv-endpoint="$first:${MASTER_PORT:-29400}" --rdzv-id="$SLURM_JOB_ID" \
  "$@" &
step=$!
# The trap ends the first wait.
wait "$step" || wait "$step"
