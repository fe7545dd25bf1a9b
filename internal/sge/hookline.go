package sge

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/sys/install"
)

// relation says what a hook does with the command that the queue had before.
type relation string

const (
	chained   relation = "--then"        // run the queue's own first
	inherited relation = "--then-global" // run first what the queue took from the cluster's or the host's configuration
	replaced  relation = "--replaces"    // only keep it for an undo
)

// hookLine is the arguments in a queue's prolog or epilog setting:
//
//	root@PREFIX/libexec/gpulease/launch prolog [--default 1/JOB] [--starter PATH] [--then OLD...]
//
// The setting reaches each host with each job, so it carries what a host could not know otherwise.
type hookLine struct {
	byDefault charge // the complex's default when set-up last ran
	starter   string // the queue's earlier starter_method
	relation  relation
	old       []string
}

const (
	asRoot   = "root@"
	launcher = "launch"
)

// startsSafely reports whether a setting runs the launcher as root, with no program before it.
// Any other, even the env -i of earlier releases, would start with the submitter's loader variables.
func startsSafely(setting string) bool {
	first, _, _ := strings.Cut(setting, " ")
	return strings.HasPrefix(first, asRoot) && isOurs(first, launcher)
}

func (h hookLine) format(tree install.Tree, hook string) string {
	words := []string{asRoot + tree.Libexec(launcher), hook}
	if h.byDefault != (charge{}) {
		words = append(words, "--default", fmt.Sprintf("%g/%v", h.byDefault.Amount, h.byDefault.Per))
	}
	if h.starter != "" {
		words = append(words, "--starter", h.starter)
	}
	if len(h.old) > 0 {
		words = append(append(words, string(h.relation)), h.old...)
	}
	return strings.Join(words, " ")
}

// parseSetting reads a queue's setting, and reports whether it is ours.
func parseSetting(setting string) (hookLine, bool) {
	words := strings.Fields(setting)
	i := slices.IndexFunc(words, func(w string) bool { return isOurs(w, launcher) })
	if i < 0 || i+1 >= len(words) {
		return hookLine{}, false
	}
	h, err := parseArguments(words[i+2:])
	return h, err == nil
}

// isOurs reports whether path is the named program of any installed tree.
func isOurs(path, name string) bool {
	return strings.HasSuffix(path, install.Tree{Prefix: "/"}.Libexec(name))
}

// parseArguments stops at the old command, whose words may come from the submitter.
func parseArguments(args []string) (hookLine, error) {
	var h hookLine
	for ; len(args) >= 2; args = args[2:] {
		switch r := relation(args[0]); r {
		case chained, inherited, replaced:
			h.relation, h.old = r, args[1:]
			return h, nil
		case "--starter":
			h.starter = args[1]
		case "--default":
			amount, per, _ := strings.Cut(args[1], "/")
			n, err := strconv.ParseFloat(amount, 64)
			if h.byDefault = (charge{n, parseConsumption(per)}); err != nil || h.byDefault.Per == notConsumed {
				return h, fmt.Errorf("the hook's --default is %q; write it as 1/JOB or 1/YES", args[1])
			}
		default:
			return h, fmt.Errorf("the hook has no option %q; run gpulease setup sge again", args[0])
		}
	}
	if len(args) > 0 {
		return h, fmt.Errorf("the hook does not take %q; run gpulease setup sge again", args[0])
	}
	return h, nil
}
