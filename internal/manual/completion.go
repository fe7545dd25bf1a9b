package manual

import (
	"fmt"
	"strings"

	"github.com/alecthomas/kong"

	"github.com/gpulease/gpulease/internal/sys/text"
)

// Completion writes a completion script for bash, zsh or fish. The script does not run the program.
func Completion(app *kong.Application, shell string) (string, error) {
	switch strings.ToLower(shell) {
	case "bash":
		return bash(app.Node), nil
	case "zsh":
		return zsh(app.Node), nil
	case "fish":
		return fish(app.Node), nil
	}
	return "", fmt.Errorf("there is no completion for %q; name bash, zsh or fish", shell)
}

// bashScript walks the words so far to find the command, and a flag that still lacks its value.
// Bash makes three words of --flag=value.
const bashScript = `# bash completion for %[1]s
_%[1]s() {
	local cur=${COMP_WORDS[COMP_CWORD]} at=%[1]s flag='' words='' i
	COMPREPLY=()
	for ((i = 1; i < COMP_CWORD; i++)); do
		if [[ $flag ]]; then
			[[ ${COMP_WORDS[i]} == = ]] || flag=''
			continue
		fi
		case "$at ${COMP_WORDS[i]}" in
%[2]s		esac
	done
	[[ $cur == = ]] && cur=''
	[[ ! $flag && $cur == -* ]] && flag=-
	case "$at $flag" in
%[3]s	esac
	mapfile -t COMPREPLY < <(compgen -W "$words" -- "$cur")
}
complete -o default -F _%[1]s %[1]s
`

const bashCommandLine = `		%[1]s-[!-]* | %[1]s--?*) ;;
		%[1]s*)
			[[ ${COMP_WORDS[i]} == -- ]] && i=$((i + 1))
			if declare -F _command_offset >/dev/null; then
				_command_offset "$i"
			elif ((i == COMP_CWORD)); then
				mapfile -t COMPREPLY < <(compgen -c -- "$cur")
			fi
			return
			;;
`

func bash(root *kong.Node) string {
	var walk, offer strings.Builder
	for _, node := range commands(root) {
		at := path(node) + " "
		var options, words []string
		for _, f := range flags(node) {
			for _, spelling := range spellings(f) {
				options = append(options, spelling)
				if takesValue(f) {
					fmt.Fprintf(&walk, "\t\t%s) flag=--%s ;;\n", text.Quote(at+spelling), f.Name)
				}
			}
			if values := choices(f.Value); len(values) > 0 {
				fmt.Fprintf(&offer, "\t%s) words=%s ;;\n", text.Quote(at+"--"+f.Name), text.Quote(strings.Join(values, " ")))
			}
		}
		for _, child := range children(node) {
			words = append(words, child.Name)
			fmt.Fprintf(&walk, "\t\t%s) at=%[1]s ;;\n", text.Quote(path(child)))
		}
		for _, arg := range node.Positional {
			words = append(words, choices(arg)...)
		}
		list := text.Quote(strings.Join(words, " "))
		if runsCommand(node) {
			fmt.Fprintf(&walk, bashCommandLine, text.Quote(at))
			list = `$(compgen -c -- "$cur")`
		}
		fmt.Fprintf(&offer, "\t%s) words=%s ;;\n", text.Quote(at+"-"), text.Quote(strings.Join(options, " ")))
		fmt.Fprintf(&offer, "\t%s) words=%s ;;\n", text.Quote(at), list)
	}
	return fmt.Sprintf(bashScript, root.Name, walk.String(), offer.String())
}

// zsh writes a function for each command. The file works from $fpath, and when it is sourced.
func zsh(root *kong.Node) string {
	var out strings.Builder
	fmt.Fprintf(&out, "#compdef %s\n", root.Name)
	for _, node := range commands(root) {
		function := "_" + strings.ReplaceAll(path(node), " ", "_")
		fmt.Fprintf(&out, "\n%s() {\n\tlocal curcontext=$curcontext state state_descr line\n\ttypeset -A opt_args\n\t_arguments -C -S", function)
		if runsCommand(node) {
			out.WriteString(" -A '-*'")
		}
		for _, spec := range zshSpecs(node) {
			fmt.Fprintf(&out, " \\\n\t\t%s", text.Quote(spec))
		}
		if len(children(node)) > 0 {
			var described []string
			for _, child := range children(node) {
				described = append(described, text.Quote(child.Name+":"+firstSentence(child.Help)))
			}
			fmt.Fprintf(&out, " && return\n\tlocal -a names=(\n\t\t%s\n\t)\n\tcase $state in\n", strings.Join(described, "\n\t\t"))
			fmt.Fprintf(&out, "\tname) _describe command names ;;\n\trest) (($+functions[%s_$words[1]])) && %[1]s_$words[1] ;;\n\tesac", function)
		}
		out.WriteString("\n}\n")
	}
	fmt.Fprintf(&out, "\nif [[ $funcstack[1] == _%s ]]; then _%[1]s \"$@\"; else compdef _%[1]s %[1]s; fi\n", root.Name)
	return out.String()
}

func zshSpecs(node *kong.Node) []string {
	action := func(v *kong.Value) string {
		if values := choices(v); len(values) > 0 {
			return ":" + v.Name + ":(" + strings.Join(values, " ") + ")"
		}
		return ":" + v.Name + ":_default"
	}
	var specs []string
	for _, f := range flags(node) {
		help := "[" + strings.NewReplacer(`\`, `\\`, "[", `\[`, "]", `\]`).Replace(firstSentence(f.Help)) + "]"
		for _, spec := range spellings(f) {
			switch {
			case !takesValue(f):
				spec += help
			case strings.HasPrefix(spec, "--"):
				spec += "=" + help + action(f.Value)
			default:
				spec += "+" + help + action(f.Value)
			}
			if f.IsCumulative() || f.IsCounter() {
				spec = "*" + spec
			}
			specs = append(specs, spec)
		}
	}
	if len(children(node)) > 0 {
		return append(specs, "(-): :->name", "(-)*:: :->rest")
	}
	if runsCommand(node) {
		return append(specs, "(-)*::command:_normal")
	}
	for _, arg := range node.Positional {
		if arg.IsCumulative() {
			specs = append(specs, "*"+action(arg))
		} else {
			specs = append(specs, action(arg))
		}
	}
	return specs
}

// fishScript tells whether the words so far lead to a given command, as bashScript does.
const fishScript = `# fish completion for %[1]s
function __%[1]s_at
	set -l at %[1]s
	set -l skip 1
	for word in (commandline -opc)
		if test $skip = 1
			set skip 0
		else if contains -- "$at $word" %[2]s
			set skip 1
		else if contains -- "$at $word" %[3]s
			set at "$at $word"
		else if contains -- $at %[4]s; and not string match -qr -- '^-[^-]|^--.' $word
			set at "$at ..."
		end
	end
	test "$at" = "$argv"
end
`

func fish(root *kong.Node) string {
	quote := func(s string) string { return "'" + strings.NewReplacer(`\`, `\\`, `'`, `\'`).Replace(s) + "'" }
	var lines strings.Builder
	var valued, paths, runners []string
	for _, node := range commands(root) {
		paths = append(paths, quote(path(node)))
		start := fmt.Sprintf("complete -c %s -n '__%[1]s_at %s'", root.Name, path(node))
		for _, child := range children(node) {
			fmt.Fprintf(&lines, "%s -f -a %s -d %s\n", start, child.Name, quote(firstSentence(child.Help)))
		}
		for _, f := range flags(node) {
			lines.WriteString(start)
			for _, spelling := range spellings(f) {
				if long, ok := strings.CutPrefix(spelling, "--"); ok {
					lines.WriteString(" -l " + long)
				} else {
					lines.WriteString(" -s " + spelling[1:])
				}
				if takesValue(f) {
					valued = append(valued, quote(path(node)+" "+spelling))
				}
			}
			if values := choices(f.Value); len(values) > 0 {
				lines.WriteString(" -x -a " + quote(strings.Join(values, " ")))
			} else if takesValue(f) {
				lines.WriteString(" -r")
			}
			fmt.Fprintf(&lines, " -d %s\n", quote(firstSentence(f.Help)))
		}
		for _, arg := range node.Positional {
			if values := choices(arg); len(values) > 0 {
				fmt.Fprintf(&lines, "%s -f -a %s\n", start, quote(strings.Join(values, " ")))
			}
		}
		if runsCommand(node) {
			runners = append(runners, quote(path(node)))
			fmt.Fprintf(&lines, "%s -f -a '(__fish_complete_command)'\n", start)
		}
	}
	return fmt.Sprintf(fishScript, root.Name, strings.Join(valued, " "), strings.Join(paths, " "), strings.Join(runners, " ")) + lines.String()
}
