#!/bin/sh
# The prolog of urgent.q. It waits up to two minutes until the requeued jobs have left this host.
# Without it, an urgent job that is quicker than they are is sent back, and they start again.
tries=600
while [ $tries -gt 0 ] && /bin/grep -qsx queue=low.q "$SGE_JOB_SPOOL_DIR"/../*/config; do
	/bin/sleep 0.2
	tries=$((tries - 1))
done
