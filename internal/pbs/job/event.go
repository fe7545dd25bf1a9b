package job

import (
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/pbs/sensor"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const (
	// eventFormat is the version of what hook.py and this file say to each other.
	eventFormat = "1"
	// eventLimit leaves room for a job of 100,000 chunks.
	eventLimit = 32 << 20
)

// event is what the hook was told, by the names of PBS's job attributes.
type event map[string]string

func readEvent(r io.Reader) (event, error) {
	data, err := files.ReadAll(r, eventLimit)
	if err != nil {
		return nil, fmt.Errorf("read the event: %w", err)
	}
	e := event{}
	for field := range strings.SplitSeq(string(data), "\x00") {
		if name, value, ok := strings.Cut(field, "="); ok && len(e) < 100 {
			e[name] = value
		}
	}
	switch {
	case e["format"] != eventFormat:
		return nil, errors.New("the hook is of another release; run gpulease setup pbs --apply")
	case e["event"] != "periodic" && e["event"] != "trial" && !client.IsJobID(e["id"]):
		return nil, fmt.Errorf("%q is no job id", text.Cut(e["id"], 40))
	}
	return e, nil
}

func (e event) primary() bool { return e["primary"] == "True" }

func (e event) booking() client.Booking {
	return client.Booking{Vnodes: e["exec_vnode"], Hosts: e["exec_host2"], Chunks: e["schedselect"]}
}

// hasGPUs reports whether the job has GPUs on any host.
func (e event) hasGPUs() bool {
	request, elsewhere, err := e.booking().OnHost(place.Resources(e["resource"]), nil)
	return err != nil || request.Count+elsewhere > 0
}

func (e event) resource(name string) string {
	return client.ValueOf(client.Split(e["Resource_List"], ','), name)
}

// cannotBeSentAway reports a job that would come back at once after a refusal. A reservation ignores a lowered count,
// and a delay would make OpenPBS 23 end the array with no subjob run.
func (e event) cannotBeSentAway() bool {
	return client.IsSubjob(e["id"]) && client.IsReservation(e["queue"]) && e.attempts().Repeated()
}

func (e event) logf(format string, args ...any) {
	ledger.Owner{Job: e["id"], User: e["euser"]}.Logf(syslog.Warn, format, args...)
}

func (e event) attempts() mom.Attempts {
	return mom.Attempts{RunCount: client.Number(e["run_count"]), RunVersion: client.Number(e["run_version"])}
}

// run tells a rerun from the run before it. Unlike run_count, nobody can lower run_version.
func (e event) run() string {
	if version := e.attempts().RunVersion; version > 0 {
		return strconv.Itoa(version)
	}
	return strconv.Itoa(e.attempts().RunCount)
}

// answer is what the hook is to do, in order. An earlier release's hook file passes over the verbs that it does not know.
type answer struct{ strings.Builder }

func (a *answer) add(words ...string) {
	for i, word := range words {
		words[i] = text.Plain(word)
	}
	a.WriteString(strings.Join(words, "\t") + "\n")
}

func (a *answer) publish(settings []sensor.Setting) {
	for _, s := range settings {
		a.add("set", s.Vnode, s.Resource, s.Kind, s.Value)
	}
}
