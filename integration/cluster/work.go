package cluster

import (
	"os"
	"slices"
	"strings"
)

// workScript is a job that finds double use by itself, with no help from the ledger:
// it takes a flock on one file for each GPU that it was given. Shares add up the sizes of those that live.
const workScript = `#!/bin/bash
# work SECONDS | work until FILE
out=@OUT@
umask 0
who=${JOB_ID:-${PBS_JOBID:-pid$$}}.${SGE_TASK_ID/undefined/1}
for id in ${GPULEASE_UUIDS//,/ }; do
	exec {lock}>>"$out/lock.$id"
	flock -n ${GPULEASE_SHARE_MIB:+-s} $lock || echo "$who $id" >>"$out/double"
done
if [[ $GPULEASE_SHARE_MIB ]]; then
	exec {turn}>>"$out/turn.$id"
	flock $turn
	exec {own}>>"$out/share.$id.$who.$GPULEASE_SHARE_MIB"
	flock $own
	for share in "$out/share.$id".*; do
		if flock -n "$share" true; then rm -f "$share"; else ((declared += ${share##*.})); fi
	done
	((declared <= GPULEASE_CARD_MIB)) || echo "$who $id has $declared MiB of shares" >>"$out/double"
	flock -u $turn
fi
echo "$who|$HOSTNAME|${CUDA_VISIBLE_DEVICES-unset}|${GPULEASE_GPUS-unset}|$$" >>"$out/started"
if [[ $1 == until ]]; then
	until [[ -e $out/$2 ]]; do sleep 0.2; done
else
	sleep "${1:-0}"
fi
echo "$who" >>"$out/finished"
`

// Work is the path of a job script that notes its GPUs, detects double use, and runs for
// as many seconds as its argument says or, given "until NAME", until Signal(NAME).
func (in *Installation) Work() string { return in.Path("work") }

// WriteWork puts Work into place.
func (in *Installation) WriteWork() {
	in.T.Helper()
	in.Check(os.Mkdir(in.Path("out"), 0o777))
	in.Check(os.Chmod(in.Path("out"), 0o777))
	in.Write("work", strings.ReplaceAll(workScript, "@OUT@", in.Path("out")))
}

// Signal ends the work that waits for name.
func (in *Installation) Signal(name string) {
	in.T.Helper()
	_, err := Exec("touch", in.Path("out", name))
	in.Check(err)
}

// Start is what one run of Work saw. Visible and GPUs are "unset" for a missing variable.
type Start struct {
	Job, Host, Visible, GPUs, PID string
}

// Starts lists the runs of Work so far: all, or those of one job or task.
func (in *Installation) Starts(job string) (starts []Start) {
	for line := range strings.Lines(in.Read("out", "started")) {
		if f := strings.Split(strings.TrimSpace(line), "|"); len(f) == 5 && (job == "" || f[0] == job || strings.HasPrefix(f[0], job+".")) {
			starts = append(starts, Start{f[0], f[1], f[2], f[3], f[4]})
		}
	}
	return starts
}

// Started waits for a job to begin its Work.
func (in *Installation) Started(job string) Start {
	in.T.Helper()
	in.Await("job "+job+" to start", func() bool { return len(in.Starts(job)) > 0 })
	return in.Starts(job)[0]
}

// Finished lists, in order of their names, the tasks that have come to the end of Work.
func (in *Installation) Finished() []string {
	return slices.Sorted(strings.FieldsSeq(in.Read("out", "finished")))
}

// Doubles lists the runs of Work that found one of their GPUs in use.
func (in *Installation) Doubles() string { return in.Read("out", "double") }
