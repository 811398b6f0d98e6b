#!/usr/bin/env bash
# Trains on the GPUs of one node, through as many time limits as it takes. From the folder of a checkout or a bundle:
#
#   sbatch slurm/one-node.sbatch configs/70b.toml [--set table.key=value]...
#
# From elsewhere, set PPTRAIN_HOME to that folder. Options of sbatch override the lines below; add your partition and
# account in the same way. Compute nodes often lack internet, so run `pptrain fetch CONFIG` first.

#SBATCH --job-name=pptrain
#SBATCH --nodes=1
# One task a GPU. Every task must see all of them, so do not use --gpus-per-task.
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --mem=128G
#SBATCH --time=04:00:00
# Five minutes before the limit, this script is told to save. Allow more for a slow disk or checkpoint.copy_command.
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
# A requeued job would otherwise start its log anew.
#SBATCH --open-mode=append

# shellcheck source=slurm/job.sh
source "${PPTRAIN_HOME:-$SLURM_SUBMIT_DIR}/slurm/job.sh" || exit 2
run_job "$@"
