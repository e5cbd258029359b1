package vm

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"regexp"
)

// consoleEnv shows the console after every run, not only after a fault or a warning.
const consoleEnv = "PURERDMA_CONSOLE"

const kernelFault = `(?m)^.*(\bBUG:|kernel BUG|Oops|Kernel panic|general protection fault|blocked for more than).*$`

// A console holds what a machine's kernel and QEMU itself have printed. It is read once the
// machine has ended.
type console struct {
	side side
	text []byte
}

func (c *console) Write(data []byte) (int, error) {
	c.text = append(c.text, bytes.ReplaceAll(data, []byte("\r"), nil)...)
	return len(data), nil
}

// report returns the kernel's first fault. It shows the console if there is one, if the kernel
// warned, or if the run failed for another reason.
func (c *console) report(w io.Writer, failed bool) error {
	fault := regexp.MustCompile(kernelFault).Find(c.text)
	if len(c.text) > 0 && (failed || fault != nil || bytes.Contains(c.text, []byte("WARNING: CPU")) || os.Getenv(consoleEnv) != "") {
		_, _ = fmt.Fprintf(w, "---- the %s's console ----\n%s\n----\n", c.side, bytes.TrimSpace(c.text))
	}
	if fault != nil {
		return fmt.Errorf("the %s's kernel failed: %s", c.side, fault)
	}
	return nil
}
