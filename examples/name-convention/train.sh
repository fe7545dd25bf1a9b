#!/bin/sh
#$ -N train
#$ -S /bin/sh
#$ -cwd
#$ -j y

# The one added line. What follows runs on a GPU of its own, as G0-train or G1-train.
qwrap --inside || exec qwrap sh "$0" "$@"

echo "job $JOB_ID trains on GPU $CUDA_VISIBLE_DEVICES"
"$@"
