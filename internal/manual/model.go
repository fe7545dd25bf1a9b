// Package manual writes man pages and shell completion from a program's kong model,
// so that neither can fall behind the program.
package manual

import (
	"slices"
	"strings"

	"github.com/alecthomas/kong"
)

// commands lists a node and every visible command below it, parents first.
func commands(node *kong.Node) []*kong.Node {
	all := []*kong.Node{node}
	for _, child := range children(node) {
		all = append(all, commands(child)...)
	}
	return all
}

func children(node *kong.Node) []*kong.Node {
	return slices.DeleteFunc(slices.Clone(node.Children), func(n *kong.Node) bool { return n.Hidden })
}

// path is the words that call a command: "gpulease setup sge".
func path(node *kong.Node) string {
	if node.Parent == nil {
		return node.Name
	}
	return path(node.Parent) + " " + node.Name
}

func ownFlags(node *kong.Node) []*kong.Flag {
	return slices.DeleteFunc(slices.Clone(node.Flags), func(f *kong.Flag) bool { return f.Hidden })
}

// flags adds those of the node's parents, which kong also accepts after it.
func flags(node *kong.Node) []*kong.Flag { return slices.Concat(node.AllFlags(true)...) }

// spellings lists the ways to write a flag, the short one first.
func spellings(f *kong.Flag) []string {
	var all []string
	if f.Short != 0 {
		all = append(all, "-"+string(f.Short))
	}
	for _, name := range append([]string{f.Name}, f.Aliases...) {
		all = append(all, "--"+name)
	}
	switch f.Tag.Negatable {
	case "":
	case "_": // kong's mark for the usual negation
		all = append(all, "--no-"+f.Name)
	default:
		all = append(all, "--"+f.Tag.Negatable)
	}
	return all
}

func takesValue(f *kong.Flag) bool { return !f.IsBool() && !f.IsCounter() }

// choices lists the values that an enumeration allows, and nothing for any other value.
func choices(v *kong.Value) []string {
	return slices.DeleteFunc(v.EnumSlice(), func(choice string) bool { return choice == "" })
}

// runsCommand reports whether the node's arguments are another program's command line.
func runsCommand(node *kong.Node) bool {
	return slices.ContainsFunc(node.Positional, func(v *kong.Value) bool { return v.PassthroughMode != kong.PassThroughModeNone })
}

// firstSentence is as much help as fits beside a completion.
func firstSentence(help string) string {
	first, _, _ := strings.Cut(strings.Join(strings.Fields(help), " "), ". ")
	return strings.TrimSuffix(first, ".")
}
