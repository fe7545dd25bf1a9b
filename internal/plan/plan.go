// Package plan shows and applies the changes that a set-up command wants to make.
package plan

import (
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/gpulease/gpulease/internal/sys/text"
)

// Step is one change.
type Step struct {
	What    string // the change, in words
	Command string // the command that makes it by hand
	Do      func(ctx context.Context) error
}

// Runner prints steps and, if Apply is set, runs them.
type Runner struct {
	Out   io.Writer
	Apply bool
	count int
}

// Run handles steps in order, and stops at the first that fails.
func (r *Runner) Run(ctx context.Context, steps ...Step) error {
	for _, step := range steps {
		r.count++
		fmt.Fprintf(r.Out, "%3d. %s\n", r.count, text.Plain(step.What))
		for line := range strings.Lines(step.Command) {
			fmt.Fprintf(r.Out, "       %s\n", text.Plain(strings.TrimSuffix(line, "\n")))
		}
		if r.Apply {
			if err := step.Do(ctx); err != nil {
				return fmt.Errorf("step %d: %w\nthe steps before it are done; fix this and run the same command again", r.count, err)
			}
		}
	}
	return nil
}

// Note prints a remark between steps.
func (r *Runner) Note(line string) { fmt.Fprintf(r.Out, "note: %s\n", text.Plain(line)) }

// Finish prints the last line. done describes the result after all steps.
func (r *Runner) Finish(done string) {
	switch {
	case r.count == 0:
		fmt.Fprintf(r.Out, "Nothing to change. %s\n", done)
	case r.Apply:
		fmt.Fprintf(r.Out, "Done. %s\n", done)
	default:
		fmt.Fprintln(r.Out, "Nothing was changed. Add --apply to take these steps.")
	}
}
