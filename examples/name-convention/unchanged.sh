#!/bin/sh
#$ -N simulate
#$ -S /bin/sh
#$ -cwd
#$ -j y

# This script knows nothing of qwrap. Submit it with: qwrap -n 2 submit unchanged.sh
echo "job $JOB_ID simulates on GPUs $CUDA_VISIBLE_DEVICES"
"$@"
