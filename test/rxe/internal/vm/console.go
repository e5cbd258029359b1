package vm

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"regexp"
	"sync"
)

const (
	// consoleEnv shows the console after every run, not only after a fault or a warning.
	consoleEnv = "PURERDMA_CONSOLE"

	kernelFault = `(?m)^.*(\bBUG:|kernel BUG|Oops|int3: \d+ \[#|Kernel panic|general protection fault|blocked for more than).*$`

	// agentReady is what the agent prints before it takes its first request.
	agentReady = "agent: ready"
)

// A console holds what a machine's kernel and QEMU itself have printed.
type console struct {
	side side

	mu       sync.Mutex
	text     []byte
	reported int // the length of the text that report has seen
}

func (c *console) Write(data []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.text = append(c.text, bytes.ReplaceAll(data, []byte("\r"), nil)...)
	return len(data), nil
}

// killedWhileBooting reports whether the kernel's first fault is an int3, and came before the agent
// could take a request. The kernel patches its own code by way of a breakpoint, and an emulated CPU
// may go on running QEMU's translation of that after another has removed it.
func (c *console) killedWhileBooting() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return bytes.Contains(regexp.MustCompile(kernelFault).Find(c.text), []byte("int3: ")) && !bytes.Contains(c.text, []byte(agentReady))
}

// report returns the kernel's first fault since the last report. It shows that part of the console
// if there is one, if the kernel warned, or if the run failed for another reason.
func (c *console) report(w io.Writer, failed bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	text := c.text[c.reported:]
	// The next report sees an unfinished line again.
	c.reported = bytes.LastIndexByte(c.text, '\n') + 1
	fault := regexp.MustCompile(kernelFault).Find(text)
	if len(text) > 0 && (failed || fault != nil || bytes.Contains(text, []byte("WARNING: CPU")) || os.Getenv(consoleEnv) != "") {
		_, _ = fmt.Fprintf(w, "---- the %s's console ----\n%s\n----\n", c.side, bytes.TrimSpace(text))
	}
	if fault != nil {
		return fmt.Errorf("the %s's kernel failed: %s", c.side, fault)
	}
	return nil
}
