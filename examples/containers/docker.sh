#!/bin/sh
# Runs a command in a Docker container that has only the job's GPUs:
#
#   docker.sh [options of docker run] image python train.py
#
# Do not pass CUDA_VISIBLE_DEVICES on: the container counts its GPUs from 0.
if [ -n "${GPULEASE_UUIDS?run this in a job, or under qwrap}" ]; then
	# Without the inner quotes, Docker splits the list at its commas.
	set -- --gpus "\"device=$GPULEASE_UUIDS\"" "$@"
else
	# CUDA images ask for all GPUs, and get them where NVIDIA's runtime is the default.
	set -- --env NVIDIA_VISIBLE_DEVICES=void "$@"
fi
exec docker run --rm "$@"
