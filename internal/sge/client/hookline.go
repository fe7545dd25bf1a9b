package client

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/sys/install"
)

// relation says what a hook does with the command that the queue had before.
type relation string

// The relations, as options of a hook line.
const (
	Chained   relation = "--then"        // run the queue's own first
	Inherited relation = "--then-global" // run first what the queue took from the cluster's or the host's configuration
	Replaced  relation = "--replaces"    // only keep it for an undo
)

// HookLine is the arguments in a queue's prolog or epilog setting:
//
//	root@PREFIX/libexec/gpulease/launch prolog [--default 1/JOB] [--starter PATH] [--then OLD...]
//
// The setting reaches each host with each job, so it carries what a host could not know otherwise.
type HookLine struct {
	ByDefault Charge // the complex's default when set-up last ran
	Starter   string // the queue's earlier starter_method
	Relation  relation
	Old       []string
}

const asRoot = "root@"

// The programs in libexec that a queue's settings name.
const (
	Launcher = "launch"
	Starter  = "starter"
)

// StartsSafely reports whether a setting runs the launcher as root, with no program before it.
// Any other, even the env -i of earlier releases, would start with the submitter's loader variables.
func StartsSafely(setting string) bool {
	first, _, _ := strings.Cut(setting, " ")
	return strings.HasPrefix(first, asRoot) && IsOurs(first, Launcher)
}

// Format writes the setting for a hook, "prolog" or "epilog".
func (h HookLine) Format(tree install.Tree, hook string) string {
	words := []string{asRoot + tree.Libexec(Launcher), hook}
	if h.ByDefault != (Charge{}) {
		words = append(words, "--default", fmt.Sprintf("%g/%v", h.ByDefault.Amount, h.ByDefault.Per))
	}
	if h.Starter != "" {
		words = append(words, "--starter", h.Starter)
	}
	if len(h.Old) > 0 {
		words = append(append(words, string(h.Relation)), h.Old...)
	}
	return strings.Join(words, " ")
}

// ParseHookLine reads a queue's setting, and reports whether it is ours.
func ParseHookLine(setting string) (HookLine, bool) {
	words := strings.Fields(setting)
	i := slices.IndexFunc(words, func(w string) bool { return IsOurs(w, Launcher) })
	if i < 0 || i+1 >= len(words) {
		return HookLine{}, false
	}
	h, err := ParseArguments(words[i+2:])
	return h, err == nil
}

// IsOurs reports whether path is the named program of any installed tree.
func IsOurs(path, name string) bool {
	return strings.HasSuffix(path, install.Tree{Prefix: "/"}.Libexec(name))
}

// ParseArguments stops at the old command, whose words may come from the submitter.
func ParseArguments(args []string) (HookLine, error) {
	var h HookLine
	for ; len(args) >= 2; args = args[2:] {
		switch r := relation(args[0]); r {
		case Chained, Inherited, Replaced:
			h.Relation, h.Old = r, args[1:]
			return h, nil
		case "--starter":
			h.Starter = args[1]
		case "--default":
			amount, per, _ := strings.Cut(args[1], "/")
			n, err := strconv.ParseFloat(amount, 64)
			h.ByDefault = Charge{n, parseConsumption(per)}
			if err != nil || h.ByDefault.Per == NotConsumed {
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
