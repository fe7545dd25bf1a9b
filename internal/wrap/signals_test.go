package wrap

import (
	"go/ast"
	"go/build"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"testing"
)

// declarations maps each top-level name in the files to its type or, without one, to its value.
func declarations(t *testing.T, dir string, files ...string) map[string]string {
	t.Helper()
	found := map[string]string{}
	for _, name := range files {
		file, err := parser.ParseFile(token.NewFileSet(), filepath.Join(dir, name), nil, parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		ast.Inspect(file, func(node ast.Node) bool {
			switch node := node.(type) {
			case *ast.FuncDecl:
				return false
			case *ast.TypeSpec:
				found[node.Name.Name] = types.ExprString(node.Type)
			case *ast.ValueSpec:
				for i, name := range node.Names {
					if node.Type != nil {
						found[name.Name] = types.ExprString(node.Type)
					} else if i < len(node.Values) {
						found[name.Name] = types.ExprString(node.Values[i])
					}
				}
			}
			return true
		})
	}
	return found
}

// A variable that the runtime renames or resizes would still link, and qwrap would read the wrong memory.
// TestQwrapPassesOnIgnoredAndBlockedSignals, in integration, checks what the variables hold.
func TestTheRuntimeDeclaresTheLinkedVariables(t *testing.T) {
	ours := declarations(t, ".", "signals_exact.go")
	for _, arch := range []string{"amd64", "arm64"} {
		target := build.Default
		target.GOOS, target.GOARCH = "linux", arch
		pkg, err := target.Import("runtime", "", 0)
		if err != nil {
			t.Fatal(err)
		}
		theirs := declarations(t, pkg.Dir, pkg.GoFiles...)
		if theirs["fwdSig"] != "[_NSIG]uintptr" || ours["initialHandlers"] != "["+theirs["_NSIG"]+"]uintptr" {
			t.Errorf("%s: runtime.fwdSig is %q with _NSIG = %q, but initialHandlers is %q",
				arch, theirs["fwdSig"], theirs["_NSIG"], ours["initialHandlers"])
		}
		if theirs["initSigmask"] != "sigset" || ours["initialMask"] != theirs["sigset"] {
			t.Errorf("%s: runtime.initSigmask is %q with sigset = %q, but initialMask is %q",
				arch, theirs["initSigmask"], theirs["sigset"], ours["initialMask"])
		}
	}
}
