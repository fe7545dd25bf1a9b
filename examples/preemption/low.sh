#!/bin/sh
#$ -S /bin/sh
#$ -cwd
#$ -q low.q
#$ -ckpt requeue
#$ -r y
#$ -l gpu=1
exec "$@"
