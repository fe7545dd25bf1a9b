#!/bin/sh
# Runs a command in a Podman container that has only the job's GPUs:
#
#   podman.sh [options of podman run] image python train.py
#
# The host's CDI file must name the GPUs by UUID; `nvidia-ctk cdi list` shows its names.
# Do not pass CUDA_VISIBLE_DEVICES on: the container counts its GPUs from 0.
uuids=${GPULEASE_UUIDS?run this in a job, or under qwrap}
for uuid in $(echo "$uuids" | tr , ' '); do
	set -- --device "nvidia.com/gpu=$uuid" "$@"
done
# CUDA images ask for all GPUs, and get them where NVIDIA's older OCI hook is installed.
exec podman run --rm --env NVIDIA_VISIBLE_DEVICES=void "$@"
