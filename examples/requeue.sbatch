#!/bin/bash
# A job that saves and requeues itself before its time runs out, as often as it takes.
# From the project's folder: sbatch examples/requeue.sbatch [--epochs N]
#SBATCH --job-name=requeue
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=00:30:00
#SBATCH --requeue
# Without this, each attempt would overwrite the log of the one before.
#SBATCH --open-mode=append
# Leave time for one step or validation, and a save. SLURM may send the signal up to 60 s earlier than asked.
#SBATCH --signal=USR1@120

# For GPUs, add --gpus-per-node with the number of tasks a node.
srun python examples/requeue.py "$@"
