package main

import (
	"embed"
	"fmt"
	"strings"
)

// share holds the man pages and the completion scripts, laid out as they are installed.
//
//go:embed all:share
var share embed.FS

// program chooses what manual and completion describe. qwrap cannot have these commands itself,
// since its arguments are another program's command line.
type program struct {
	Program string `arg:"" optional:"" enum:"gpulease,qwrap" default:"gpulease" help:"gpulease or qwrap."`
}

type manualCmd struct{ program }

func (c manualCmd) Run(a *app) error { return printShared(a, "man/man1/"+c.Program+".1") }

type completionCmd struct {
	Shell string `arg:"" help:"bash, zsh or fish."`
	program
}

func (c completionCmd) Run(a *app) error {
	switch strings.ToLower(c.Shell) {
	case "bash":
		return printShared(a, "bash-completion/completions/"+c.Program)
	case "zsh":
		return printShared(a, "zsh/site-functions/_"+c.Program)
	case "fish":
		return printShared(a, "fish/vendor_completions.d/"+c.Program+".fish")
	}
	return fmt.Errorf("there is no completion for %q; name bash, zsh or fish", c.Shell)
}

func printShared(a *app, path string) error {
	data, err := share.ReadFile("share/" + path)
	if err == nil {
		_, err = a.stdout.Write(data)
	}
	return err
}
