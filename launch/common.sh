# shellcheck shell=bash disable=SC2034
# Sourced by the scripts that start jobs, in a checkout, a bundle or an installation.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=${PPTRAIN_BUILD:-build}
[[ $build == /* ]] || build=$root/$build
pptrain=$build/pptrain mpirun=$build/mpirun
if [[ -d $root/libexec ]]; then
  pptrain=$root/bin/pptrain mpirun=$root/bin/mpirun
elif [[ $root == */share/pptrain ]]; then
  pptrain=${root%/share/pptrain}/bin/pptrain mpirun=mpirun
fi

has() { command -v "$1" >/dev/null; }

die() {
  echo "$(basename "$0"): $*" >&2
  exit 2
}

gpu_count() {
  if [[ -v CUDA_VISIBLE_DEVICES ]]; then
    tr ',' '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c '^[0-9GM]' || true
  else
    nvidia-smi -L 2>/dev/null | grep -c '^GPU' || true
  fi
}

# One a GPU, unless PPTRAIN_RANKS says otherwise.
rank_count() {
  local gpus
  gpus=$(gpu_count)
  echo "${PPTRAIN_RANKS:-$((gpus > 0 ? gpus : 1))}"
}

require_programs() { [[ -x $pptrain ]] || die "there is no $pptrain. Run tools/build first"; }

# A script's background jobs start with SIGINT ignored, and then bash cannot trap it. Takes the script's arguments.
regain_sigint() {
  if [[ -n $(trap -p INT) ]] && env --default-signal=INT true 2>/dev/null; then exec env --default-signal=INT "$0" "$@"; fi
}

# Open MPI calls a job "aborted" whenever a rank's status is not 0, also after a clean stop. pptrain has given the cause by
# then, so those two banners are left out of mpirun's own messages.
without_exit_banners() {
  local line banner=''
  trap '' INT TERM HUP USR1
  while IFS= read -r line; do
    if [[ -z $banner && $line != ----------* ]]; then
      echo "$line"
    elif [[ -z $banner || $line != ----------* ]]; then
      banner+=$line$'\n'
    else
      [[ $banner == *non-zero* ]] || echo "$banner$line"
      banner=
    fi
  done
  printf %s "$banner"
}

# supervise LAUNCHER... runs mpirun or srun, and returns its status. Sets `signal` to the name of the one that came.
# Either launcher answers SIGINT and SIGTERM by killing its ranks, but passes SIGUSR1 and SIGUSR2 on. So it runs in a
# session of its own, out of the terminal's reach. The first signal goes on as SIGUSR2, which ranks never count as a
# second one, and each later signal as SIGUSR1.
supervise() {
  local launcher messages status=0 name tick signals=0 passed_on=1 signalled_at='' ranks_seen_at=''
  signal=
  # shellcheck disable=SC2064  # the name is meant to be expanded now
  for name in INT TERM HUP USR1; do trap "signal=$name signals=\$((signals + 1))" "$name"; done
  trap : PIPE
  exec {messages}> >(without_exit_banners >&2)
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OPAL_OUTPUT_STDERR_FD=9 PMIX_OUTPUT_STDERR_FD=9 \
    setsid setpriv --pdeathsig TERM "$@" </dev/null 9>&"$messages" {messages}>&- &
  launcher=$!
  for ((tick = 0; ; ++tick)); do
    kill -0 "$launcher" 2>/dev/null || break
    if [[ -n $signal && -z $signalled_at ]]; then
      signalled_at=$tick
      echo "$(basename "$0"): SIG$signal: waiting for the run to be saved" >&2 || true
    fi
    # A launcher that is still starting its ranks drops the signal, so it is repeated.
    if [[ -n $signalled_at ]] && (((tick - signalled_at) % 50 == 0)); then kill -s USR2 "$launcher" || true; fi
    if ((signals > passed_on)); then
      passed_on=$signals
      kill -s USR1 "$launcher" || true
    fi
    if ((tick % 10 == 0)) && pgrep --parent "$launcher" --exact pptrain >/dev/null; then ranks_seen_at=$tick; fi
    # When its own ranks have ended, mpirun still waits for ever for a node that it cannot reach.
    if [[ -n $ranks_seen_at ]] && ((tick - ranks_seen_at > 100)); then
      pkill --signal KILL --session "$launcher"
      return 1
    fi
    sleep 0.1 || true
  done
  wait "$launcher" || status=$?
  # The signal came before the ranks could catch it, so that they had nothing to save.
  if [[ -n $signal ]] && ((status == 128 + $(kill -l USR2))); then status=75; fi
  return "$status"
}
