#!/bin/sh
# setup.sh GPUS HOST...: creates urgent.q and low.q on hosts that have GPUS GPUs each. Run it as a manager.
set -eu
file=$(mktemp)
trap 'rm -f "$file"' EXIT
gpus=$1
shift
hosts=$*

# "when x" requeues a job that is suspended. Nothing is saved for it.
cat >"$file" <<END
ckpt_name requeue
interface userdefined
ckpt_command NONE
migr_command NONE
restart_command NONE
clean_command NONE
ckpt_dir /tmp
signal NONE
when xsr
END
qconf -Ackpt "$file"

qconf -sc >"$file"
if ! grep -q '^gpu ' "$file"; then
	echo 'gpu gpu INT <= YES JOB 0 0' >>"$file"
	qconf -Mc "$file"
fi

# queue NAME TYPE CHECKPOINT SUBORDINATE
queue() {
	qconf -sq | sed -e "s/^qname .*/qname $1/" -e "s/^hostlist .*/hostlist $hosts/" -e "s/^slots .*/slots $gpus/" \
		-e "s/^qtype .*/qtype $2/" -e "s/^ckpt_list .*/ckpt_list $3/" -e "s/^subordinate_list .*/subordinate_list $4/" \
		-e "s/^complex_values .*/complex_values gpu=$gpus/" -e "s/^pe_list .*/pe_list NONE/" \
		-e "s/^load_thresholds .*/load_thresholds NONE/" >"$file"
	qconf -Aq "$file"
}

queue low.q NONE requeue NONE
queue urgent.q 'BATCH INTERACTIVE' NONE low.q=1
qconf -mattr queue prolog "$(cd "$(dirname "$0")" && pwd)/wait-for-low.sh" urgent.q

gpulease setup sge --queue urgent.q,low.q --apply
