#!/bin/bash
# A job array over three splits times three seeds, submitted from the checkout:
#   sbatch scripts/sweep.sbatch RUNS --config rml --data.root DIR --data.labeled_fraction 0.0625
# Afterwards: semiseg report RUNS/*
#SBATCH --job-name=semiseg-sweep
#SBATCH --array=0-8
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

runs=$1
shift
split=$((SLURM_ARRAY_TASK_ID / 3))
seed=$((SLURM_ARRAY_TASK_ID % 3))
exec bash scripts/fit.sbatch fit "$@" --data.split_seed "$split" --seed_everything "$seed" \
    --run_dir "$runs/split${split}_seed${seed}"
