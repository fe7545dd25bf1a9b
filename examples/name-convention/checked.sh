#!/bin/sh
#$ -N checked
#$ -S /bin/sh
#$ -cwd
#$ -j y

# cuda_memtest's script tests the GPU before and after the program.
exec qwrap --check-with "${SANITY_CHECK:-/opt/cuda_memtest/sanity_check.sh}" "$@"
