#!/bin/bash
# One run on several nodes, which saves and requeues itself before its time is up:
#   sbatch scripts/fit.sbatch fit --config rml --data.root DIR --run_dir RUN
# Options given to sbatch replace those below. RUN must be on a disk that all nodes share.
#SBATCH --job-name=semiseg
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 semiseg "$@" --config cluster \
    --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE"
status=$?

# 138 is how a run ends after SIGUSR1.
if [ "$status" -eq 138 ]; then
    # One task of an array has the whole array's SLURM_JOB_ID, which would requeue them all.
    task=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
    scontrol requeue "${task:-$SLURM_JOB_ID}"
fi
exit "$status"
