// Package rxe gives tests a real soft-RoCE device, on machines that have none.
//
// A package hands its TestMain to [Main], and each test that needs RDMA calls [Require]:
//
//	func TestMain(m *testing.M) { rxe.Main(m) }
//
//	func TestEcho(t *testing.T) {
//		link := rxe.Require(t)
//		// Open link.Name, listen on link.Addr.
//	}
//
// The tests use this machine's rxe device if it has a usable one. Otherwise the test binary runs
// in a throw-away QEMU guest, once that has been prepared:
//
//	go run github.com/purerdma/purerdma/test/rxe/cmd/rxe-guest prepare
//
// With neither, the tests that need a device skip. PURERDMA_STRICT=1 makes them fail instead.
// PURERDMA_KERNEL chooses the guest's kernel (6.1, 6.12 or a path), and the guest over a local device.
// Each package boots a guest of its own, unless go test runs under `rxe-guest share`.
package rxe

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/purerdma/purerdma/test/fixture/testenv"
	"github.com/purerdma/purerdma/test/rxe/internal/image"
	"github.com/purerdma/purerdma/test/rxe/internal/softroce"
	"github.com/purerdma/purerdma/test/rxe/internal/vm"
)

// An Option changes the guest that [Main] boots.
type Option struct{ apply func(*vm.Job) }

// TwoHosts wires a second guest to the first, for [RequirePeer]. It boots when a test first asks
// for it.
func TwoHosts() Option {
	return Option{func(job *vm.Job) { job.TwoHosts = true }}
}

// mainCalled and noGuest are written before any test starts.
var (
	mainCalled bool
	noGuest    error // why the tests are not in a guest
)

// Main runs the package's tests where soft-RoCE is, and exits with their status. Call it from
// TestMain. Whatever comes before the call runs on the host and again in the guest.
//
// In a guest the tests run as root, with the same flags, environment and directory. They see the
// host's files but cannot change them, except that coverage, profiles and testdata are copied back
// at the end. A kernel oops or a guest that hangs fails the run.
func Main(m *testing.M, options ...Option) {
	mainCalled = true
	playRole()
	flag.Parse()
	if testenv.UnderModel() {
		os.Exit(m.Run())
	}
	if vm.Inside() {
		connectPeer()
		status := m.Run()
		if status == 0 {
			releasePeer()
		}
		os.Exit(status)
	}

	job := vm.Job{Stdout: os.Stdout, Stderr: os.Stderr}
	for _, option := range options {
		if option.apply != nil {
			option.apply(&job)
		}
	}
	if job.Image, noGuest = chooseGuest(); noGuest != nil {
		// A kernel that was asked for by name must not be replaced by a skip or by this machine's.
		if os.Getenv(image.KernelEnv) != "" {
			exit(noGuest)
		}
		os.Exit(m.Run())
	}
	if flagValue("test.list") != "" {
		os.Exit(m.Run())
	}
	status, err := runInGuest(&job)
	if err != nil {
		exit(err)
	}
	os.Exit(status)
}

func exit(err error) {
	fmt.Fprintln(os.Stderr, "rxe:", err)
	os.Exit(1)
}

func chooseGuest() (image.Image, error) {
	if device, ok := softroce.Find(); ok && os.Getenv(image.KernelEnv) == "" && !testenv.Strict() {
		return image.Image{}, fmt.Errorf("the tests are using this machine's %s; run `make test`, or set %s", device.Name, image.KernelEnv)
	}
	im, err := image.Choose("", "")
	if err == nil {
		err = vm.Check(im)
	}
	if errors.Is(err, image.ErrNotPrepared) {
		err = fmt.Errorf("%w; run `make test`, or `go run github.com/purerdma/purerdma/test/rxe/cmd/rxe-guest prepare`", err)
	}
	return im, err
}

func runInGuest(job *vm.Job) (status int, err error) {
	if job.Agent, err = os.Executable(); err != nil {
		return 0, err
	}
	job.Args = []string{job.Agent}
	for _, arg := range os.Args[1:] {
		// Without this log, go test does not cache a result that depends on the guest's kernel.
		if !strings.HasPrefix(arg, "-test.testlogfile=") {
			job.Args = append(job.Args, arg)
		}
	}
	job.Outputs = testOutputs()
	// The tests report their own timeout, with stacks, unless they are stuck in the kernel. It does
	// not apply to benchmarks and fuzzing.
	timeout, _ := time.ParseDuration(flagValue("test.timeout"))
	if timeout > 0 && flagValue("test.bench") == "" && flagValue("test.fuzz") == "" {
		job.Timeout = timeout + 30*time.Second
	}
	if socket := os.Getenv(vm.SharedEnv); socket != "" {
		return job.RunShared(socket)
	}
	return job.Run()
}

// testOutputs lists where the testing package writes.
func testOutputs() []string {
	outputDir := flagValue("test.outputdir")
	paths := []string{"testdata", filepath.Join(outputDir, "_artifacts")}
	for _, name := range []string{"gocoverdir", "fuzzcachedir"} {
		if dir := flagValue("test." + name); dir != "" {
			paths = append(paths, dir)
		}
	}
	for _, name := range []string{"coverprofile", "cpuprofile", "memprofile", "blockprofile", "mutexprofile", "trace"} {
		switch file := flagValue("test." + name); {
		case filepath.IsAbs(file):
			paths = append(paths, file)
		case file != "":
			paths = append(paths, filepath.Join(outputDir, file))
		}
	}
	return paths
}

func flagValue(name string) string {
	if f := flag.Lookup(name); f != nil {
		return f.Value.String()
	}
	return ""
}
