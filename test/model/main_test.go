// These tests show how far the ConnectX model can be trusted: they run C programs on it through
// Debian's libmlx5. docs/model.md lists them.
package model_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/fixture/testenv"
	"github.com/purerdma/purerdma/test/rxe"
)

// Each test starts a model of its own. The passes of the test matrix that are for rxe show that
// the model also runs on the guests' kernels.
func TestMain(m *testing.M) {
	buildVerify()
	if testenv.Device() == testenv.RXE || !model.Supported() {
		rxe.Main(m)
	}
	m.Run()
}

// verifyVariable holds the path of the program in testdata, or else why it could not be built.
const verifyVariable = "PURERDMA_BUILT_VERIFY"

// buildVerify compiles once, on the host, beside the test binary, where go test removes the result.
func buildVerify() {
	if os.Getenv(verifyVariable) != "" {
		return
	}
	self, _ := os.Executable() // without it the compiler fails
	sources, _ := filepath.Glob("testdata/*.c")
	result := self + ".verify"
	out, err := exec.Command("gcc", append(sources, "-O1", "-Wall", "-o", result, "-libverbs", "-lmlx5")...).CombinedOutput()
	if err != nil {
		result = fmt.Sprintf("needs gcc and libibverbs-dev, which `make test` installs: %v\n%s", err, out)
	}
	_ = os.Setenv(verifyVariable, result)
}

func requireVerify(t *testing.T) string {
	t.Helper()
	path := os.Getenv(verifyVariable)
	if !filepath.IsAbs(path) {
		testenv.Lack(t, path)
	}
	return path
}

func requireProgram(t *testing.T, name, debianPackage string) {
	t.Helper()
	_, err := exec.LookPath(name)
	if err != nil {
		testenv.Lack(t, fmt.Sprintf("needs %s, from the package %s, which `make test` installs", name, debianPackage))
	}
}

// A port is one way to use the only device of a model.
type port struct {
	name     string
	layer    model.LinkLayer
	gidIndex int // negative for no GRH
}

var (
	roce       = port{"RoCE", model.RoCE, 3}
	infiniBand = port{"InfiniBand", model.InfiniBand, -1}
	bothPorts  = []port{roce, infiniBand}
)

const deviceName = "mlx5_0"

// on gives the configuration a device with that port.
func (p port) on(config model.Config) model.Config {
	config.Devices = []model.LinkLayer{p.layer}
	return config
}
