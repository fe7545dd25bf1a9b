#!/bin/sh
#PBS -N prepare
#PBS -l select=1:ncpus=12
#PBS -l walltime=1:00:00
echo "preparing on $(hostname) with GPUs [$CUDA_VISIBLE_DEVICES]"
