#!/bin/sh
#$ -S /bin/sh
#$ -cwd
#$ -q urgent.q
#$ -l gpu=1
exec "$@"
