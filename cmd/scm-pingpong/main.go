// Scm-pingpong times RDMA between two processes and verifies what it moves.
//
// Without a host it is the server, and with one the client:
//
//	scm-pingpong
//	scm-pingpong db1 --size 4K
//
// With --check it says whether RDMA works here, and if not, why. See --help for
// the rest.
package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"syscall"
)

const (
	exitOK = iota
	exitFailure
	exitUsage
)

// version is set by the linker. If it is empty, the module's version is printed.
var version string

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal kills
	os.Exit(run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

// run is the whole command. The end of ctx is an interrupt.
func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	o, err := parseArgs(args)
	if err != nil {
		_, _ = fmt.Fprintf(stderr, "scm-pingpong: %v\nTry 'scm-pingpong --help'.\n", err)
		return exitUsage
	}
	if o.verbose {
		o.logger = slog.New(slog.NewTextHandler(stderr, &slog.HandlerOptions{Level: slog.LevelDebug}))
	}
	switch {
	case o.help:
		_, err = io.WriteString(stdout, helpText())
	case o.version:
		_, err = fmt.Fprintf(stdout, "scm-pingpong %s %s %s/%s\n", release(), runtime.Version(), runtime.GOOS, runtime.GOARCH)
	case o.check:
		err = runCheck(ctx, o, stdout)
	case o.self || o.host != "":
		err = runClient(ctx, o, stdout, stderr)
	default:
		err = runServer(ctx, o, stdout, stderr)
	}
	if err != nil {
		_, _ = fmt.Fprintf(stderr, "scm-pingpong: %v\n", err)
		return exitFailure
	}
	return exitOK
}

func release() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return cmp.Or(version, info.Main.Version, "(devel)")
	}
	return cmp.Or(version, "(devel)")
}
