package ledger

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/sys/proc"
)

const (
	sizeVariable     = "GPULEASE_SHARE_MIB"
	fractionVariable = "GPULEASE_SHARE_FRACTION"
	cardVariable     = "GPULEASE_CARD_MIB"
	shareVariable    = "GPULEASE_SHARE"
	// defaultsVariable lists the defaults that were set, so that a copy from qsub -V is not taken for the user's choice.
	defaultsVariable = "GPULEASE_DEFAULTS"

	jaxFraction = "XLA_PYTHON_CLIENT_MEM_FRACTION"
	// contextMiB is about what a process needs beside its framework's pool.
	contextMiB = 512
)

// addShare adds the size of a share, and the settings that keep JAX and TensorFlow from taking the whole card.
// PyTorch's is left alone, since older releases fail on a key that they do not know.
func (a Assignment) addShare(v *Variables) {
	if a.Share.MiB == 0 || a.CardMiB == 0 {
		v.Remove = append(v.Remove, sizeVariable, fractionVariable, cardVariable, shareVariable)
		return
	}
	seenMiB := a.CardMiB
	if a.Limited { // CUDA then reports the limit as the card's size
		seenMiB = a.Share.MiB
	}
	fraction := func(mib int64) string { return fmt.Sprintf("%.3f", float64(max(mib*1000/seenMiB, 1))/1000) }
	v.Set = append(v.Set,
		sizeVariable+"="+strconv.FormatInt(a.Share.MiB, 10), fractionVariable+"="+fraction(a.Share.MiB),
		cardVariable+"="+strconv.FormatInt(a.CardMiB, 10), shareVariable+"="+a.Share.String())
	v.Defaults = []string{
		"TF_FORCE_GPU_ALLOW_GROWTH=true", "XLA_PYTHON_CLIENT_PREALLOCATE=false",
		jaxFraction + "=" + fraction(max(a.Share.MiB-contextMiB, a.Share.MiB/2)),
	}
}

// For decides on the defaults for an environment.
func (v Variables) For(environ []string) Variables {
	carried := ParseList(proc.Getenv(environ, defaultsVariable))
	own := slices.DeleteFunc(slices.Clone(environ), func(entry string) bool { return slices.Contains(carried, entry) })
	has := func(environ []string, name string) bool { _, found := proc.Lookup(environ, name); return found }
	defaults := slices.DeleteFunc(slices.Clone(v.Defaults), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return has(own, name) || name == jaxFraction && has(own, "XLA_CLIENT_MEM_FRACTION") // its newer name; JAX refuses both
	})
	v = Variables{Set: slices.Concat(v.Set, defaults), Remove: slices.Clone(v.Remove)}
	for _, entry := range carried {
		if name, _, _ := strings.Cut(entry, "="); isDefault(name) && !has(own, name) && !has(defaults, name) {
			v.Remove = append(v.Remove, name)
		}
	}
	if len(defaults) > 0 {
		v.Set = append(v.Set, defaultsVariable+"="+strings.Join(defaults, " "))
	} else if len(carried) > 0 {
		v.Remove = append(v.Remove, defaultsVariable)
	}
	return v
}

// isDefault keeps a submitter's list from naming other variables.
func isDefault(name string) bool {
	return name == jaxFraction || name == "XLA_PYTHON_CLIENT_PREALLOCATE" || name == "TF_FORCE_GPU_ALLOW_GROWTH"
}
