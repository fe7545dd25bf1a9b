package manual

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/alecthomas/kong"
)

// Section is a part of a man page that the model does not hold, such as FILES.
type Section struct {
	Title   string
	Text    string
	Entries []Entry
}

// Entry is a term and its meaning.
type Entry struct{ Term, Text string }

// Man writes a page for section 1 of the manual, in roff.
func Man(app *kong.Application, version string, sections ...Section) string {
	var p page
	fmt.Fprintf(&p, ".TH %s 1 \"\" \"%s\" \"User Commands\"\n.nh\n.ad l\n", escape(strings.ToUpper(app.Name)), escape(version))
	fmt.Fprintf(&p, ".SH NAME\n%s \\- %s\n.SH SYNOPSIS\n", escape(app.Name), escape(firstSentence(app.Help)))
	for _, node := range commands(app.Node) {
		if len(children(node)) == 0 {
			fmt.Fprintf(&p, ".SY \"%s\"\n%s\n.YS\n", escape(path(node)), escape(synopsis(node)))
		}
	}
	p.WriteString(".SH DESCRIPTION\n")
	p.paragraphs(app.Help + "\n\n" + app.Detail)
	p.WriteString(".SH OPTIONS\n")
	p.arguments(app.Node)
	for i, node := range commands(app.Node)[1:] {
		if i == 0 {
			p.WriteString(".SH COMMANDS\n")
		}
		fmt.Fprintf(&p, ".SS \"%s\"\n", escape(path(node)))
		p.paragraphs(node.Help + "\n\n" + node.Detail)
		p.arguments(node)
	}
	for _, section := range sections {
		fmt.Fprintf(&p, ".SH \"%s\"\n", escape(section.Title))
		p.paragraphs(section.Text)
		for _, entry := range section.Entries {
			p.entry(entry.Term, entry.Text)
		}
	}
	return p.String()
}

func synopsis(node *kong.Node) string {
	var words []string
	for _, f := range flags(node) {
		if f.Required {
			words = append(words, "--"+f.Name+placeholder(f))
		}
	}
	words = append(words, "[OPTION...]")
	for _, arg := range node.Positional {
		word := strings.ToUpper(arg.Name)
		if arg.IsCumulative() {
			word += "..."
		}
		if !arg.Required {
			word = "[" + word + "]"
		}
		words = append(words, word)
	}
	return strings.Join(words, " ")
}

func placeholder(f *kong.Flag) string {
	if !takesValue(f) {
		return ""
	}
	return " " + cmp.Or(strings.Join(choices(f.Value), "|"), f.PlaceHolder, strings.ToUpper(f.Name))
}

type page struct{ strings.Builder }

func (p *page) arguments(node *kong.Node) {
	describe := func(v *kong.Value) string {
		if v.Default == "" || strings.Contains(v.Help, "default") {
			return v.Help
		}
		return v.Help + " The default is " + v.Default + "."
	}
	for _, arg := range node.Positional {
		p.entry(cmp.Or(strings.Join(choices(arg), "|"), strings.ToUpper(arg.Name)), describe(arg))
	}
	for _, f := range ownFlags(node) {
		p.entry(strings.Join(spellings(f), ", ")+placeholder(f), describe(f.Value))
	}
}

func (p *page) entry(term, text string) {
	fmt.Fprintf(p, ".TP\n\\fB%s\\fR\n%s\n", escape(term), escape(strings.Join(strings.Fields(text), " ")))
}

// paragraphs fills text, except for indented paragraphs: those are examples, as in kong's own help.
func (p *page) paragraphs(text string) {
	for paragraph := range strings.SplitSeq(text, "\n\n") {
		switch paragraph = strings.Trim(paragraph, "\n"); {
		case paragraph == "":
		case strings.Contains("\n"+paragraph, "\n ") || strings.Contains("\n"+paragraph, "\n\t"):
			fmt.Fprintf(p, ".PP\n.nf\n%s\n.fi\n", escape(paragraph))
		default:
			fmt.Fprintf(p, ".PP\n%s\n", escape(paragraph))
		}
	}
}

// escape keeps text from being read as roff, and keeps options and quotes fit for pasting.
func escape(text string) string {
	var out strings.Builder
	previous := '\n'
	for _, r := range text {
		switch name := map[rune]string{'\\': `\e`, '-': `\-`, '\'': `\(aq`, '"': `\(dq`, '`': `\(ga`, '~': `\(ti`, '^': `\(ha`}[r]; {
		case name != "":
			out.WriteString(name)
		case r == '.' && previous == '\n':
			out.WriteString(`\&.`)
		case r > '~':
			fmt.Fprintf(&out, `\[u%04X]`, r)
		default:
			out.WriteRune(r)
		}
		previous = r
	}
	return out.String()
}
