package layout_test

import (
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// prelude declares what the code in the docs takes as given.
const prelude = `package docs

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"` + module + `rc"
	"` + module + `rdmanet"
	"` + module + `scm"
	"` + module + `test/fixture/model"
	"` + module + `test/rxe"
	"` + module + `ud"
	"` + module + `uverbs"
)

var (
	ctx                                  context.Context
	adapter                              *scm.Adapter
	req                                  *scm.Request
	ep                                   *rc.Endpoint
	u                                    *ud.Endpoint
	pd                                   *uverbs.PD
	qp                                   *uverbs.QP
	remote                               rc.Remote
	a, b, buf                            rc.Buffer
	p, privateData, reply, request, text []byte
	index, offset                        int
	imm, qkey                            uint32
	expected, replacement                uint64
	handler                              http.Handler
	iface                                *net.Interface
	serve                                func(rxe.Link, []string) error
)
`

func exportData(path string) (io.ReadCloser, error) {
	file, err := exec.Command("go", "list", "-export", "-f", "{{.Export}}", path).Output()
	if err != nil {
		return nil, fmt.Errorf("go list %s: %w", path, err)
	}
	return os.Open(strings.TrimSpace(string(file)))
}

// typeErrors checks functions, or the statements of one. It allows unused names, and
// names that are declared twice, as where a block shows both sides of a connection.
func typeErrors(files *token.FileSet, packages types.Importer, code string) (found []error) {
	if !strings.HasPrefix(code, "func ") {
		code = "func _() {\n" + code + "}"
	}
	file, err := parser.ParseFile(files, "", prelude+code, 0)
	if err != nil {
		return []error{err}
	}
	config := types.Config{Importer: packages, Error: func(err error) {
		if !err.(types.Error).Soft {
			found = append(found, err)
		}
	}}
	_, _ = config.Check("docs", files, []*ast.File{file}, nil) // Error has got them all
	return found
}

func TestTheCodeInTheDocsCompiles(t *testing.T) {
	files := token.NewFileSet()
	packages := importer.ForCompiler(files, "gc", exportData)
	require.Len(t, typeErrors(files, packages, "err := ep.Send(request)\n"), 1, "a call that lacks its context")
	pages, err := filepath.Glob("../../docs/*.md")
	require.NoError(t, err)
	checked := 0
	for _, page := range pages {
		text, err := os.ReadFile(page)
		require.NoError(t, err)
		for _, block := range strings.Split(string(text), "```go\n")[1:] {
			code, _, _ := strings.Cut(block, "```")
			assert.Empty(t, typeErrors(files, packages, code), "%s:\n%s", page, code)
			checked++
		}
	}
	assert.Positive(t, checked)
}
