package gpu

import (
	"path"
	"slices"
	"strings"
)

// Model is the name without vendor words or spaces, so that a job can ask for it:
// "NVIDIA GeForce RTX 3090" is "RTX_3090".
func (d Device) Model() string {
	words := slices.DeleteFunc(strings.Fields(d.Name), func(w string) bool {
		return slices.Contains([]string{"NVIDIA", "Tesla", "GeForce", "AMD", "Instinct", "Radeon"}, w)
	})
	return strings.Join(words, "_")
}

// Partition follows its card's name in the name of a partition, as "MIG" does in that of a MIG slice.
const Partition = "partition"

// Profile is a slice's, such as "3g.40gb" or "CPX". It is empty for a card.
func (d Device) Profile() string {
	_, profile, found := strings.Cut(d.Model(), "MIG_")
	if !found {
		_, profile, _ = strings.Cut(d.Model(), Partition+"_")
	}
	return profile
}

// SliceNoun is what people call the slice that has this name.
func SliceNoun(name string) string {
	if strings.Contains(name, " "+Partition) {
		return Partition
	}
	return "MIG slice"
}

// CardName takes the card's name from that of a slice.
func CardName(slice string) string {
	card, _, _ := strings.Cut(slice, " MIG ")
	card, _, _ = strings.Cut(card, " "+Partition)
	return card
}

// IsModel reports whether the device matches an expression. Whatever Grid Engine matches against the model does.
// An expression without "!" also matches the full name and a slice's profile, in any letter case.
func (d Device) IsModel(expression string) bool {
	if Matches(expression, d.Model()) {
		return true
	}
	return !strings.Contains(expression, "!") && slices.ContainsFunc([]string{d.Model(), d.Name, d.Profile()}, func(name string) bool {
		return name != "" && Matches(strings.ToLower(expression), strings.ToLower(name))
	})
}

// ExpressionLimit is the length from which Grid Engine refuses an expression.
const ExpressionLimit = 2048

// Matches evaluates an expression of Grid Engine: globs, joined by "!", "&", "|" and brackets. A faulty one matches nothing.
func Matches(expression, value string) bool {
	if len(expression) >= ExpressionLimit {
		return false
	}
	e := evaluation{rest: expression, value: value}
	result := e.or()
	return result && !e.faulty && strings.TrimSpace(e.rest) == ""
}

type evaluation struct {
	rest, value string
	faulty      bool
}

func (e *evaluation) take(operator string) (found bool) {
	e.rest, found = strings.CutPrefix(strings.TrimLeft(e.rest, " "), operator)
	return found
}

func (e *evaluation) or() bool {
	result := e.and()
	for e.take("|") {
		result = e.and() || result
	}
	return result
}

func (e *evaluation) and() bool {
	result := e.operand()
	for e.take("&") {
		result = e.operand() && result
	}
	return result
}

func (e *evaluation) operand() bool {
	if e.take("!") {
		return !e.operand()
	}
	if e.take("(") {
		result := e.or()
		e.faulty = !e.take(")") || e.faulty
		return result
	}
	end := strings.IndexAny(e.rest+"|", "!|&()")
	glob := strings.TrimSpace(e.rest[:end])
	e.rest, e.faulty = e.rest[end:], e.faulty || glob == ""
	plain := strings.NewReplacer(" ", "_", "/", "\x00") // a * passes over a / here
	matches, _ := path.Match(plain.Replace(glob), plain.Replace(e.value))
	return matches
}
