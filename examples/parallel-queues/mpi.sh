#!/bin/sh
#$ -S /bin/sh
#$ -cwd
#$ -q parallel.q
#$ -pe mpi-parallel 6
#$ -l gpu=1
# Each host's ranks see that host's share. qwrap --per-rank narrows it to one GPU a rank.
# shellcheck disable=SC2016 # for each rank's own shell
mpirun qwrap --per-rank sh -c 'echo "rank on $(hostname) has GPU $CUDA_VISIBLE_DEVICES"'
