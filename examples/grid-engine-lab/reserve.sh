#!/bin/sh
#$ -N g0_jobname
#$ -S /bin/sh
#$ -cwd
#$ -l gpu=1
#$ -q all.q@node01
sleep 10d
