package wrap

import (
	"context"
	"path/filepath"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/sys/run"
)

// warnOfTraps tells of command lines that do something else than they seem to.
func (w Wrapper) warnOfTraps(ctx context.Context, path string) {
	if word := placeholderInText(w.Command); word != "" && !w.Literal && !w.CPU {
		w.warn("%s is replaced inside a longer argument too; if that is a script's own text, add --literal", word)
	}
	if filepath.Base(path) != "tmux" {
		return
	}
	ask := run.Command{Path: path, Args: append(tmuxServer(w.Command[1:]), "list-sessions"), Env: w.Environ, Timeout: 2 * time.Second}
	if _, err := ask.Output(ctx); err == nil {
		w.warn("a tmux server runs already, and what it starts gets neither the GPU nor its variables; " +
			"put qwrap inside, as in: tmux new 'qwrap COMMAND', or use qwrap --detach")
	}
}

// placeholderInText returns a placeholder that stands in an argument which looks like code, and not like an option's value.
func placeholderInText(command []string) string {
	for _, arg := range command[1:] {
		for _, word := range []string{"{gpu}", "{gpus}", "{uuids}"} {
			if strings.Count(arg, word) > strings.Count(arg, "$"+word) && strings.ContainsAny(arg, " \t\n();'") {
				return word
			}
		}
	}
	return ""
}

// tmuxServer picks out the options that choose a server.
func tmuxServer(args []string) (options []string) {
	for i := 0; i < len(args) && strings.HasPrefix(args[i], "-"); i++ {
		option := args[i : i+1]
		if strings.IndexAny(args[i], "LScfT") == len(args[i])-1 && i+1 < len(args) {
			option = args[i : i+2]
			i++
		}
		if at := strings.IndexAny(option[0], "LScfT"); at >= 0 && strings.ContainsRune("LS", rune(option[0][at])) {
			options = append(options, option...)
		}
	}
	return options
}
