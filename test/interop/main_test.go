// These tests run unmodified C programs against purerdma.
package interop_test

import (
	"fmt"
	"os/exec"
	"testing"

	"github.com/purerdma/purerdma/test/fixture/testenv"
	"github.com/purerdma/purerdma/test/rxe"
)

// The C programs run through libmlx5 in test/model and test/mlx5.
func TestMain(m *testing.M) { rxe.Main(m) }

// requireProgram returns the path of one of Debian's programs. Without it the
// test skips, or fails under PURERDMA_STRICT.
func requireProgram(t testing.TB, name, debianPackage string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		testenv.Lack(t, fmt.Sprintf("needs %s, from the package %s, which `make test` installs", name, debianPackage))
	}
	return path
}
