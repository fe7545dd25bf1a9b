#!/bin/sh
#PBS -q urgent
#PBS -l select=1:gpu=1
echo "serving on $(hostname) with GPU $CUDA_VISIBLE_DEVICES"
