#!/bin/sh
#PBS -q low
#PBS -r y
#PBS -l select=1:gpu=4
echo "training on $(hostname) with GPUs $CUDA_VISIBLE_DEVICES"
sleep 3600
