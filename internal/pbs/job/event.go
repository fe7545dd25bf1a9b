package job

import (
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/pbs/sensor"
	"github.com/gpulease/gpulease/internal/sys/files"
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
	case e["event"] != "periodic" && !client.IsJobID(e["id"]):
		return nil, fmt.Errorf("%q is no job id", text.Cut(e["id"], 40))
	}
	return e, nil
}

func (e event) primary() bool { return e["primary"] == "True" }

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

// answer is what the hook is to do, in order.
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
