#!/bin/sh
# An epilog for Open Cluster Scheduler. It adds the job's GPU-seconds to its usage, under the name gpu.
# docs/policy.md says how to install it.
usage=$SGE_JOB_SPOOL_DIR/usage
[ -f "$usage" ] || exit 0 # the job did not start
seconds=$(sed -n 's/^ru_wallclock=\([0-9]*\).*/\1/p' "$usage")
gpus=$(printf '%s\n' "${GPULEASE_UUIDS-}" | tr , '\n' | grep -c .)
echo "gpu=$((gpus * ${seconds:-0}))" >>"$usage"
exit 0 # any other status would put the queue into error
