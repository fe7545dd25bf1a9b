#!/bin/sh
# Runs a command in an enroot container, on the job's GPUs:
#
#   enroot.sh [options of enroot start] container python train.py
#
# enroot passes no variable on by itself. Its containers have all of the host's GPUs, or with
# ENROOT_RESTRICT_DEV only the job's. UUIDs are right in both cases.
exec enroot start --env "CUDA_VISIBLE_DEVICES=${GPULEASE_UUIDS?run this in a job, or under qwrap}" "$@"
