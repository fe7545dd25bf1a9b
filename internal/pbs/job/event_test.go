package job

import (
	"errors"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/pbs/pbstest"
	"github.com/gpulease/gpulease/internal/sys/files"
)

type zeros struct{}

func (zeros) Read(p []byte) (int, error) { clear(p); return len(p), nil }

func TestEndlessEventIsRefused(t *testing.T) {
	_, err := readEvent(zeros{})
	pbstest.Same(t, errors.Is(err, files.ErrTooLarge), true)
}

func FuzzEvent(f *testing.F) {
	f.Add("format=1\x00event=begin\x00id=1[2].server\x00run_count=1\x00Job_Name=a\nreject\tx\x00")
	f.Fuzz(func(t *testing.T, question string) {
		e, err := readEvent(strings.NewReader(question))
		if err == nil && e["event"] != "periodic" && e["event"] != "trial" && strings.Contains(e["id"]+e.run(), "/") {
			t.Errorf("%q leaves its directory", e["id"])
		}
		var a answer
		a.add("reject", question)
		pbstest.Same(t, strings.Count(a.String(), "\n")+strings.Count(a.String(), "\t"), 2)
	})
}
