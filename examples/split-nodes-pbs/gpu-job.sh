#!/bin/sh
#PBS -N train
#PBS -l select=1:ncpus=2:ngpus=2
#PBS -l walltime=1:00:00
echo "training on $(hostname) with GPUs $CUDA_VISIBLE_DEVICES"
