#!/bin/sh
# Run once, as root on the server.
set -e
gpulease setup pbs --apply
qmgr -a <<'END'
create queue low queue_type=execution,enabled=true,started=true
create queue urgent queue_type=execution,enabled=true,started=true,Priority=150
set queue urgent resources_default.preempt_targets="Queue=low"
set sched preempt_order=R
END
