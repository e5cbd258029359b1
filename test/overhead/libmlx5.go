package main

import (
	"bufio"
	_ "embed"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"time"
)

//go:embed testdata/libmlx5.c
var libmlx5Source string

func compile(program string) error {
	cc := exec.Command("cc", "-O2", "-Wall", "-Wextra", "-Werror", "-o", program, "-x", "c", "-", "-libverbs", "-lmlx5")
	cc.Stdin = strings.NewReader(libmlx5Source)
	output, err := cc.CombinedOutput()
	if err != nil {
		return fmt.Errorf("the benchmark needs a C compiler and libibverbs-dev, which `make bench` installs: %w\n%s", err, output)
	}
	return nil
}

// A peer is a process of testdata/libmlx5.c.
type peer struct {
	process *exec.Cmd
	orders  io.WriteCloser
	answers *bufio.Reader
}

// startPeer returns once the process has made its queues.
func startPeer(program string) (*peer, error) {
	p := &peer{process: exec.Command(program)}
	p.process.Stderr = os.Stderr
	var err error
	p.orders, err = p.process.StdinPipe()
	if err != nil {
		return nil, err
	}
	answers, err := p.process.StdoutPipe()
	if err != nil {
		return nil, err
	}
	p.answers = bufio.NewReader(answers)
	err = p.process.Start()
	if err == nil {
		_, err = p.run("empty", 0)
	}
	return p, err
}

// run returns the processor time that the work took.
func (p *peer) run(work string, count int) (took time.Duration, err error) {
	_, err = fmt.Fprintln(p.orders, work, count)
	if err == nil {
		_, err = fmt.Fscanln(p.answers, &took)
	}
	if err != nil {
		return 0, fmt.Errorf("libmlx5 has ended: %w", err)
	}
	return took, nil
}

func (p *peer) stop() {
	_ = p.orders.Close()
	_ = p.process.Wait() // run has reported a failure
}
