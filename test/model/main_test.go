// These tests show how far the ConnectX model can be trusted: they run C programs on it through
// Debian's libmlx5. docs/model.md lists them.
package model_test

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/fixture/testenv"
	"github.com/purerdma/purerdma/test/rxe"
)

// Each test starts a model of its own, and the native pass of the matrix runs them all. The passes
// that are for rxe only show that the model also starts and moves data on the guests' kernels.
func TestMain(m *testing.M) {
	build("verify", "testdata/*.c", "-libverbs", "-lmlx5")
	build("datpeer", "../interop/testdata/datpeer.c", "-DDAT_EXTENSIONS", "-ldat2")
	if testenv.Device() == testenv.RXE {
		_ = flag.Set("test.run", "PayloadsArrive") // a -run on the command line replaces it
	}
	if testenv.Device() == testenv.RXE || !model.Supported() {
		rxe.Main(m)
	}
	m.Run()
}

// builtVariable holds the path of one of our C programs, or else why it could not be built.
func builtVariable(name string) string { return "PURERDMA_BUILT_" + strings.ToUpper(name) }

// build compiles once, on the host, beside the test binary, where go test removes the result.
func build(name, sources string, flags ...string) {
	if os.Getenv(builtVariable(name)) != "" {
		return
	}
	self, _ := os.Executable()
	files, _ := filepath.Glob(sources) // without them the compiler fails
	result := self + "." + name
	out, err := exec.Command("gcc", slices.Concat(files, []string{"-O1", "-Wall", "-o", result}, flags)...).CombinedOutput()
	if err != nil {
		result = fmt.Sprintf("needs gcc, libibverbs-dev and libdapl-dev, which `make test` installs: %v\n%s", err, out)
	}
	_ = os.Setenv(builtVariable(name), result)
}

func requireBuilt(t *testing.T, name string) string {
	t.Helper()
	path := os.Getenv(builtVariable(name))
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
