#!/usr/bin/env bash
# Trains on the GPUs of several nodes, through as many time limits as it takes. It is used like one-node.sbatch:
#
#   sbatch --nodes=4 slurm/several-nodes.sbatch configs/70b.toml [--set table.key=value]...
#
# Every node must see pptrain, the config and the model at the same paths.

#SBATCH --job-name=pptrain
#SBATCH --nodes=2
# One task a GPU. Every task must see all of its node's, so do not use --gpus-per-task.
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

# If the nodes have interfaces that do not reach each other, name the one that does:
# export OMPI_MCA_btl_tcp_if_include=ib0 NCCL_SOCKET_IFNAME=ib0

# shellcheck source=slurm/job.sh
source "${PPTRAIN_HOME:-$SLURM_SUBMIT_DIR}/slurm/job.sh" || exit 2
run_job "$@"
