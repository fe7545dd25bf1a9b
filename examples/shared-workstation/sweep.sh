#!/bin/sh
# Runs a program once for each seed, as many at a time as there are free GPUs:
#
#   sweep.sh ./train 1 2 3 4 5
#
# The program takes its GPU's number as an argument.
program=$1
shift
pids=
for seed; do
	qwrap --quiet --pick processes "$program" --device '{gpu}' --seed "$seed" &
	pids="$pids $!"
done
status=0
for pid in $pids; do
	wait "$pid" || status=$?
done
exit "$status"
