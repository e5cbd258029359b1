// Package layout_test holds the module's packages to the import rules in docs/architecture.md,
// and the code in the docs to the API.
package layout_test

import (
	"fmt"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/purerdma/purerdma/"

// lowLevel lists where unsafe and assembly may be: the system, ABI and provider packages, and the
// model with the programs that drive it beside libmlx5.
var lowLevel = []string{"internal/sys", "internal/abi", "internal/provider", "test/internal/connectx", "test/mlx5", "test/overhead"}

// dependencies lists all that the library and the command may import from other modules.
var dependencies = []string{"golang.org/x/sys/unix", "github.com/vishvananda/netlink"}

func under(dir string, roots ...string) bool {
	return slices.ContainsFunc(roots, func(root string) bool { return strings.HasPrefix(dir+"/", root+"/") })
}

// brokenRule returns the rule that forbids file to import a package, or "".
func brokenRule(file, imported string) string {
	dir := path.Dir(file)
	own, isOwn := strings.CutPrefix(imported, module)
	host, _, _ := strings.Cut(imported, "/")
	switch {
	case imported == "C":
		return "there is no cgo"
	case imported == "unsafe" && !under(dir, lowLevel...):
		return "unsafe is only for " + strings.Join(lowLevel, ", ")
	case strings.HasSuffix(file, "_test.go") || under(dir, "test"):
		return ""
	case isOwn && under(own, "test"):
		return "nothing outside test/ links the model or a fixture"
	case isOwn && under(dir, "internal") && !under(dir, "internal/cm") && !under(own, "internal"):
		return "internal/cm is the only internal package that imports public ones"
	case isOwn && under(dir, "internal") && !under(dir, "internal/cm") && under(own, "internal/cm"):
		return "internal/cm stands above the other internal packages"
	case isOwn && under(dir, "cmd", "examples") && under(own, "internal"):
		return "the command and the examples use only the exported API"
	case !isOwn && strings.Contains(host, ".") && !under(dir, "examples") && !under(imported, dependencies...):
		return "the library and the command link only " + strings.Join(dependencies, " and ")
	}
	return ""
}

// violations reads every source file, whatever platform it is for.
func violations(t *testing.T, tree fs.FS) (found []string) {
	require.NoError(t, fs.WalkDir(tree, ".", func(file string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (entry.Name() == "testdata" || file == ".git"):
			return fs.SkipDir
		case path.Ext(file) == ".s" && !under(path.Dir(file), lowLevel...):
			found = append(found, file+": assembly is only for "+strings.Join(lowLevel, ", "))
		case path.Ext(file) == ".go":
			text, err := fs.ReadFile(tree, file)
			require.NoError(t, err)
			parsed, err := parser.ParseFile(token.NewFileSet(), file, text, parser.ImportsOnly)
			require.NoError(t, err)
			for _, spec := range parsed.Imports {
				imported := strings.Trim(spec.Path.Value, "\"`")
				if rule := brokenRule(file, imported); rule != "" {
					found = append(found, fmt.Sprintf("%s imports %s: %s", file, imported, rule))
				}
			}
		}
		return nil
	}))
	return found
}

func TestTheModuleKeepsItsImportRules(t *testing.T) {
	require.FileExists(t, "../../go.mod")
	for _, violation := range violations(t, os.DirFS("../..")) {
		t.Error(violation)
	}
}

func TestEachRuleCanFail(t *testing.T) {
	for _, c := range []struct{ file, imported, want string }{
		{"uverbs/a.go", "C", "no cgo"},
		{"rc/a_windows.go", "unsafe", "unsafe is only for"},
		{"internal/system/a.go", "unsafe", "unsafe is only for"},
		{"rc/a_amd64.s", "", "assembly is only for"},
		{"cmd/x/a.go", module + "test/fixture/model", "nothing outside test/"},
		{"internal/queue/a.go", module + "uverbs", "the only internal package"},
		{"internal/queue/a.go", module + "internal/cm", "stands above"},
		{"examples/x/a.go", module + "internal/sys", "only the exported API"},
		{"scm/a.go", "github.com/stretchr/testify/assert", "link only"},
	} {
		found := violations(t, fstest.MapFS{c.file: {Data: fmt.Appendf(nil, "package a; import %q", c.imported)}})
		if assert.Len(t, found, 1, c.file) {
			assert.Contains(t, found[0], c.want)
		}
	}
}
