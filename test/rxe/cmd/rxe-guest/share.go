package main

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/purerdma/purerdma/test/rxe/internal/image"
	"github.com/purerdma/purerdma/test/rxe/internal/vm"
)

// share runs the job's program on this machine, and serves one guest to it until it has ended.
func share(job *vm.Job) (status int, err error) {
	// Only this user can enter the directory, and so reach the socket.
	dir, err := os.MkdirTemp("", "rxe-guest-")
	if err != nil {
		return 0, err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	socket := filepath.Join(dir, "socket")
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	if err != nil {
		return 0, err
	}
	job.TwoHosts = true
	served := make(chan error)
	go func() { served <- job.Share(listener) }()

	status, err = runHere(job.Args, vm.SharedEnv+"="+socket, image.KernelEnv+"="+job.Image.Source)
	_ = listener.Close()
	return status, errors.Join(err, <-served)
}

// runHere passes the first signal on to the program, and returns its status as a shell would.
func runHere(args []string, env ...string) (int, error) {
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.Env = append(os.Environ(), env...)
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	defer signal.Stop(signals)
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	go func() {
		s := <-signals
		signal.Stop(signals)
		_ = cmd.Process.Signal(s)
	}()
	err := cmd.Wait()
	if cmd.ProcessState == nil {
		return 0, err
	}
	status := cmd.ProcessState.Sys().(syscall.WaitStatus)
	if status.Signaled() {
		return 128 + int(status.Signal()), nil
	}
	return status.ExitStatus(), nil
}
