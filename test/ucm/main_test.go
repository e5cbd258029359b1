// Package ucm tests package ucm against Debian's uDAPL, and on InfiniBand. On rxe, uDAPL's ucm
// provider needs testdata/ucmshim.c preloaded. On the model's InfiniBand port it needs nothing.
package ucm

import (
	"bytes"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/fixture/testenv"
	"github.com/purerdma/purerdma/ucm"
)

//go:embed testdata/ucmshim.c
var shimSource []byte

// shimVariable has the shim's path, or why it was not built, for the guest.
const shimVariable = "PURERDMA_BUILT_UCMSHIM"

func TestMain(m *testing.M) {
	if os.Getenv(shimVariable) == "" && testenv.Device() != testenv.Model {
		_ = os.Setenv(shimVariable, buildShim())
	}
	device.Main(m, device.Model(model.Config{Devices: []model.LinkLayer{model.InfiniBand, model.InfiniBand, model.RoCE}, NoMemlock: true}))
}

// buildShim writes the shim beside the test binary, where go test removes it.
func buildShim() string {
	self, _ := os.Executable()
	cmd := exec.Command("gcc", "-O1", "-shared", "-fPIC", "-o", self+".ucmshim.so", "-x", "c", "-", "-ldl")
	cmd.Stdin = bytes.NewReader(shimSource)
	if text, err := cmd.CombinedOutput(); err != nil {
		return fmt.Sprintf("gcc: %v\n%s", err, text)
	}
	return self + ".ucmshim.so"
}

func open(t *testing.T, name string) *ucm.Adapter {
	t.Helper()
	a, err := ucm.Open(name, &ucm.Config{HandshakeTimeout: cmtest.Patience})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, a.Close()) })
	return a
}

func errOf[T any](_ T, err error) error { return err }
