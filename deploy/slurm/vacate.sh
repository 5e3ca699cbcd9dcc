#!/bin/sh
# Slurm's prolog and epilog: moves the pools that no process holds off the job's GPUs.
#
# Slurm drains the node if either fails, so this succeeds whatever happens, unless the settings
# ask otherwise. They are explained in their file.
PATH=${PATH:-/usr/bin:/bin}:/usr/local/bin:/usr/bin:/bin
settings=${GPUMEMD_SLURM_SETTINGS:-/etc/gpumemd/slurm.conf}

say() {
  printf '%s\n' "$1" | while IFS= read -r line; do
    printf 'job %s: %s\n' "${SLURM_JOB_ID:-?}" "$line" >&2
    logger -t gpumemd-slurm -- "job ${SLURM_JOB_ID:-?}: $line" 2>/dev/null
  done
}

# Prints the name by which gpumemctl knows Slurm's GPU number $1.
gpu_of() {
  number=$1
  case $number in *[!0-9]*) return 1 ;; esac
  [ -n "$GPUS" ] || { echo "$number" && return; }
  for gpu in $GPUS; do
    [ "$number" -gt 0 ] || { echo "$gpu" && return; }
    number=$((number - 1))
  done
  return 1
}

# Prints how many seconds to wait where the settings do not say. Slurm may give a batch job up as
# missing if its prolog outlasts BatchStartTimeout. A prolog must not call scontrol, so this reads
# Slurm's file.
default_timeout() {
  [ "${SLURM_SCRIPT_CONTEXT:-}" = prolog_slurmd ] || { echo 120 && return; }
  allowed=$(LC_ALL=C sed -nE 's/#.*//; s/^(.*\s)?BatchStartTimeout\s*=\s*"?0*([0-9]{1,5}).*/\2/Ip' \
    "${SLURM_CONF:-/etc/slurm/slurm.conf}" 2>/dev/null | tail -n 1)
  seconds=$((${allowed:-10} - 2))
  echo $((seconds < 1 ? 1 : seconds > 120 ? 120 : seconds))
}

# In a subshell, so that no mistake in the settings can end the script. 42 asks for a drain.
(
  set -f
  GPUS='' TIMEOUT=$(default_timeout) DRAIN=no
  if [ -e "$settings" ]; then
    # As an editor on Windows may have saved it.
    text=$(LC_ALL=C sed 's/^\xef\xbb\xbf//; s/\r$//' "$settings")
    if ! (set -e && eval "$text") 2>/dev/null; then
      say "nothing moved, since $settings has a mistake"
      exit
    fi
    eval "$text"
  fi
  export GPUMEMD_DIR="${GPUMEMD_DIR:-/run/gpumemd}"
  [ -n "${SLURM_JOB_GPUS:-}" ] && [ -S "$GPUMEMD_DIR/admin.sock" ] || exit
  mistake=$(timeout "$TIMEOUT" true 2>&1)
  [ $? -ne 125 ] || { say "nothing moved, since TIMEOUT in $settings has a mistake: $mistake" && exit; }

  # One command for each, so that a GPU which the daemon does not know holds up no other. Only
  # the wait for its report is cut short. It goes on moving in a session of its own, since Slurm
  # kills this script's process group.
  report=$(
    for number in $(echo "$SLURM_JOB_GPUS" | tr , ' '); do
      if gpu=$(gpu_of "$number"); then
        setsid --fork gpumemctl vacate -- "$gpu" </dev/null 2>&1 | timeout "$TIMEOUT" cat ||
          [ $? -ne 124 ] || echo "stopped waiting for GPU $gpu after $TIMEOUT s" &
      else
        echo "Slurm's GPU $number is unknown; see GPUS in $settings"
      fi
    done
  )
  say "$report"
  if [ "$DRAIN" = yes ] && [ "${SLURM_SCRIPT_CONTEXT:-}" = prolog_slurmd ] &&
    printf '%s\n' "$report" | grep -Eq '^(stuck|stopped waiting) '; then
    exit 42
  fi
)
[ $? -ne 42 ]
