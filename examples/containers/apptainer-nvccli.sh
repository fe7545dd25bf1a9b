#!/bin/sh
# Runs a command in an Apptainer container whose /dev has only the job's GPUs:
#
#   apptainer-nvccli.sh image.sif python train.py
#
# CUDA counts those from 0, so the host's indices would be wrong there. UUIDs are right everywhere.
exec apptainer exec --nvccli --contain --env "CUDA_VISIBLE_DEVICES=${GPULEASE_UUIDS:?ask for a GPU, or use qwrap}" "$@"
