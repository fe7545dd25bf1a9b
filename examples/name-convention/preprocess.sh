#!/bin/sh
#$ -N preprocess
#$ -S /bin/sh
#$ -cwd
#$ -j y

# Heavy work that sees no GPU, and gives way to the threads that drive one.
exec qwrap --cpu "$@"
