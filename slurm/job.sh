# shellcheck shell=bash
# Sourced by the batch scripts: starts the ranks, and continues a run that was saved before the time limit.
#
#   PPTRAIN_LAUNCHER  srun | mpirun. By default srun, where the site's Slurm has PMIx.

# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../launch/common.sh"

start_ranks() {
  local launcher=mpirun
  if srun --mpi=list 2>&1 | grep -w pmix >/dev/null; then launcher=srun; fi
  if [[ ${PPTRAIN_LAUNCHER:-$launcher} == srun ]]; then
    # Some versions of srun do not inherit the cores of a task. --wait ends the others soon after one has died.
    supervise srun --mpi=pmix --wait=10 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$pptrain" "$@"
  else
    supervise "$mpirun" --bind-to none --oversubscribe -np "$SLURM_NTASKS" "$pptrain" "$@"
  fi
}

# Submits this script again, to start after this job. Options that sbatch had on its command line are not in the
# script, so the main ones are read back from the job.
chain_job() {
  local options=() option value
  for option in job-name:%j partition:%P account:%a qos:%q time:%l nodes:%D constraint:%f mem:%m gres:%b; do
    value=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format="${option#*:}")
    case ${option%:*}=$value in
      gres=N/A) options+=(--gres=none) ;;
      gres=*) options+=("--gres=${value//gres[:\/]/}") ;;
      *= | *="(null)") ;;
      *) options+=("--${option%:*}=$value") ;;
    esac
  done
  sbatch "${options[@]}" --no-requeue --dependency="afterany:$SLURM_JOB_ID" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    --ntasks-per-node="$((SLURM_NTASKS / SLURM_JOB_NUM_NODES))" "$0" "$@"
}

run_job() {
  local status=0
  require_programs
  start_ranks "$@" || status=$?
  # SIGTERM comes from scancel, which shall end the run, or from a preemption, after which Slurm requeues by itself.
  if ((status == 75)) && [[ $signal != TERM ]]; then
    if [[ $(scontrol --oneliner show job "$SLURM_JOB_ID") == *" Requeue=1 "* ]] && scontrol requeue "$SLURM_JOB_ID"; then
      echo "Requeued job $SLURM_JOB_ID"
    else
      chain_job "$@" || die "the run is saved, but no next job could be submitted. Submit the same command again"
    fi
  fi
  exit "$status"
}
