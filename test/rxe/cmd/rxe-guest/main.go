// Command rxe-guest prepares a throw-away QEMU guest that has soft-RoCE, and runs programs in it.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"

	"github.com/purerdma/purerdma/test/rxe/internal/image"
	"github.com/purerdma/purerdma/test/rxe/internal/vm"
)

const usage = `usage: rxe-guest prepare [flags]
       rxe-guest run [flags] PROGRAM [ARGUMENT...]
       rxe-guest share [-kernel SERIES] PROGRAM [ARGUMENT...]

prepare downloads a kernel into the user's cache. It installs nothing and needs no root.
run does the same, boots the kernel with the device rxe0, and runs PROGRAM there as root.
The guest sees this machine's files, cannot change them, and has no network to the outside.
share runs PROGRAM, such as go test, on this machine. The test binaries under it that
call rxe.Main take turns in one guest, in place of booting one each.
The exit status is PROGRAM's, or 125 if the guest failed.

Examples:
  rxe-guest prepare -kernel 6.1
  rxe-guest run ibv_devinfo -v
  rxe-guest run -out report.txt sh -c 'rdma link >report.txt'
  rxe-guest share go test -p 1 ./...
  GOARCH=arm64 go test -exec 'rxe-guest run -arch arm64' ./...

Flags:
`

const (
	exitUsage       = 2
	exitGuestFailed = 125
)

func main() {
	job := vm.Job{Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr}
	flags := flag.NewFlagSet("rxe-guest", flag.ExitOnError)
	kernel := flags.String("kernel", "", "a Debian `series` (6.1, 6.12), or the path of a kernel image or .deb (default $"+image.KernelEnv+", else 6.12)")
	arch := flags.String("arch", runtime.GOARCH, "the guest's `architecture`, amd64 or arm64")
	flags.DurationVar(&job.Timeout, "timeout", 0, "fail if PROGRAM runs for longer than this")
	flags.Func("out", "copy what PROGRAM writes at or under `path` back to this machine; may be repeated", func(path string) error {
		job.Outputs = append(job.Outputs, path)
		return nil
	})
	flags.Usage = func() {
		fmt.Fprint(os.Stderr, usage)
		flags.PrintDefaults()
	}
	_ = flags.Parse(os.Args[1:])
	verb := flags.Arg(0)
	if verb != "" {
		_ = flags.Parse(flags.Args()[1:])
	}
	job.Args = flags.Args()
	valid := map[string]bool{
		"prepare": len(job.Args) == 0,
		"run":     len(job.Args) > 0,
		"share":   len(job.Args) > 0 && *arch == runtime.GOARCH && job.Timeout == 0 && job.Outputs == nil,
	}
	if !valid[verb] {
		flags.Usage()
		os.Exit(exitUsage)
	}

	status, err := run(&job, *kernel, *arch, verb == "share")
	if err != nil {
		fmt.Fprintln(os.Stderr, "rxe-guest:", err)
		status = exitGuestFailed
	}
	os.Exit(status)
}

// run prepares the guest, and runs the job if it has a program.
func run(job *vm.Job, kernel, arch string, shared bool) (status int, err error) {
	if job.Image, err = image.Choose(kernel, arch); err != nil {
		return 0, err
	}
	if err := job.Image.Prepare(os.Stderr); err != nil {
		return 0, err
	}
	if err := vm.Check(job.Image); err != nil || len(job.Args) == 0 {
		return 0, err
	}
	if job.Agent, err = os.Executable(); err != nil {
		return 0, err
	}
	if shared {
		return share(job)
	}
	if job.Image.Arch != runtime.GOARCH {
		dir, err := os.MkdirTemp("", "rxe-guest-")
		if err != nil {
			return 0, err
		}
		defer func() { _ = os.RemoveAll(dir) }()
		job.Agent = filepath.Join(dir, "agent")
		if err := crossBuild(job.Agent, job.Image.Arch); err != nil {
			return 0, err
		}
	}
	return job.Run()
}

// crossBuild compiles this command for a guest that cannot run it as it is.
func crossBuild(path, arch string) error {
	info, ok := debug.ReadBuildInfo()
	if !ok {
		return errors.New("this binary does not know its own package, and so cannot be built for " + arch)
	}
	cmd := exec.Command("go", "build", "-o", path, info.Path)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOARCH="+arch)
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("building %s for %s, which must be done inside a module that requires it: %w: %s", info.Path, arch, err, out)
	}
	return nil
}
