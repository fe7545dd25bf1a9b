#!/bin/sh
# Runs a command in an Apptainer container, on the job's GPUs:
#
#   apptainer.sh [--cleanenv | --containall] image.sif python train.py
#
# Apptainer needs nothing but --nv: gpulease's variables do the rest.
exec apptainer exec --nv "$@"
