#!/bin/sh
# Runs a command under an MPS daemon of its own, so that its processes share the job's GPUs:
#
#   mps.sh mpirun -n 8 qwrap --per-rank ./solver
set -eu

# MPS counts the daemon's GPUs from 0, so the host's indices would be wrong in its clients.
export CUDA_VISIBLE_DEVICES="${GPULEASE_UUIDS:?ask for a GPU, or use qwrap}"
unset APPTAINERENV_CUDA_VISIBLE_DEVICES SINGULARITYENV_CUDA_VISIBLE_DEVICES

# With the default directory, other jobs would connect to this daemon.
directory=$(mktemp -d)
export CUDA_MPS_PIPE_DIRECTORY="$directory" CUDA_MPS_LOG_DIRECTORY="$directory"

# A server that outlives the job keeps its GPUs out of the pool.
trap 'echo quit | nvidia-cuda-mps-control || true; rm -rf "$directory"' EXIT
trap 'exit 1' HUP INT TERM
nvidia-cuda-mps-control -d
"$@"
