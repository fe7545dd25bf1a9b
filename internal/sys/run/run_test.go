package run

import (
	"errors"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/sys/files"
)

func shell(line string) Command {
	return Command{Path: "/bin/sh", Args: []string{"-c", line}, Timeout: time.Minute}
}

func TestEachEndingIsToldApart(t *testing.T) {
	out, err := shell("echo out; echo err >&2; exit 3").Output(t.Context())
	if string(out) != "out\n" || err == nil || err.Error() != "sh ended with status 3: err" {
		t.Errorf("got %q, %v", out, err)
	}
	_, err = shell("kill -SEGV $$").Output(t.Context())
	if exit, ok := errors.AsType[*ExitError](err); !ok || exit.Signal == 0 {
		t.Errorf("got %v", err)
	}
	slow := shell("sleep 1000 & wait")
	slow.Timeout = 50 * time.Millisecond
	if _, err = slow.Output(t.Context()); !errors.As(err, new(*TimeoutError)) {
		t.Errorf("got %v", err)
	}
	endless := shell("yes")
	endless.Limit = 1 << 20
	if _, err = endless.Output(t.Context()); !errors.Is(err, files.ErrTooLarge) {
		t.Errorf("got %v", err)
	}
}
