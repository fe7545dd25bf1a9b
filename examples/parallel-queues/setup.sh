#!/bin/sh
# Creates the three queues on the hosts named, and sets gpulease up for them. Run it as a manager.
set -eu
file=$(mktemp)
trap 'rm -f "$file"' EXIT
hosts=$*

# environment NAME SLOTS
environment() {
	cat >"$file" <<-END
		pe_name $1
		slots $2
		user_lists NONE
		xuser_lists NONE
		start_proc_args NONE
		stop_proc_args NONE
		allocation_rule \$round_robin
		control_slaves TRUE
		job_is_first_task FALSE
		urgency_slots min
		accounting_summary FALSE
		qsort_args NONE
	END
	qconf -Ap "$file"
}

# queue NAME TIME ENVIRONMENT
queue() {
	qconf -sq | sed -e "s/^qname .*/qname $1/" -e "s/^hostlist .*/hostlist $hosts/" -e "s/^slots .*/slots 4/" \
		-e "s/^h_rt .*/h_rt $2/" -e "s/^pe_list .*/pe_list $3/" -e "s/^load_thresholds .*/load_thresholds NONE/" \
		-e "s|^shell .*|shell /bin/sh|" -e "s/^shell_start_mode .*/shell_start_mode unix_behavior/" >"$file"
	qconf -Aq "$file"
}

environment mpi-test 4
environment mpi-parallel 64
queue test.q 1:00:00 mpi-test
queue serial.q 168:00:00 NONE
queue parallel.q 48:00:00 mpi-parallel

cat >"$file" <<END
{
	name serial_slots
	enabled TRUE
	limit queues serial.q to slots=16
}
END
qconf -Arqs "$file"

gpulease setup sge --queue test.q,serial.q,parallel.q --per slot --apply
