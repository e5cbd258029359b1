package image

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
)

// An archive downloads from the machine's apt sources. It installs nothing and needs no root.
type archive struct {
	arch    string
	work    string
	log     io.Writer
	options []string // set once the archive has package lists of its own
}

// unpack extracts into root the package that resolve names. The machine's package lists are tried
// first; where they are missing, stale or for another architecture, private ones are fetched.
func (a *archive) unpack(root string, resolve func() (string, error)) error {
	deb, err := "", errors.ErrUnsupported
	if a.options != nil || a.arch == runtime.GOARCH {
		deb, err = a.download(resolve)
	}
	if err != nil && a.options == nil {
		// An update fails if any one source does, so its error counts only if the download fails too.
		updateErr := a.update()
		if deb, err = a.download(resolve); err != nil {
			err = errors.Join(err, updateErr)
		}
	}
	if err != nil {
		return err
	}
	return unpackDeb(deb, root)
}

func (a *archive) update() error {
	lists := filepath.Join(a.work, "lists")
	a.options = []string{
		"-oDir::State::Lists=" + lists, "-oDir::State::status=" + os.DevNull, "-oDir::Cache=" + a.work,
		"-oAPT::Architecture=" + a.arch, "-oAPT::Architectures=" + a.arch, "-oAcquire::Languages=none",
	}
	if err := os.MkdirAll(filepath.Join(lists, "partial"), 0o755); err != nil {
		return err
	}
	_, _ = fmt.Fprintf(a.log, "fetching the %s package lists\n", a.arch)
	_, err := a.apt(a.work, "apt-get", "update", "-qq")
	return err
}

func (a *archive) download(resolve func() (string, error)) (string, error) {
	name, err := resolve()
	if err != nil {
		return "", err
	}
	dir, err := os.MkdirTemp(a.work, "deb-")
	if err != nil {
		return "", err
	}
	_, _ = fmt.Fprintf(a.log, "downloading %s (unpacked into the cache, not installed)\n", name)
	if _, err := a.apt(dir, "apt-get", "download", "-qq", name); err != nil {
		return "", err
	}
	return findOne(dir, "*.deb")
}

// kernelPackage follows a meta-package to the current build of a series, whose name changes with
// every update.
func (a *archive) kernelPackage(series string) (string, error) {
	depends := regexp.MustCompile(`Depends: (linux-image-` + regexp.QuoteMeta(series) + `\.\S+)`)
	for _, meta := range []string{"linux-image-" + series + "-" + a.arch, "linux-image-" + a.arch} {
		out, err := a.apt(a.work, "apt-cache", "depends", "-oAPT::Cmd::Pattern-Only=true", meta)
		if errors.Is(err, exec.ErrNotFound) {
			return "", err
		}
		if match := depends.FindSubmatch(out); match != nil {
			return string(match[1]), nil
		}
	}
	return "", fmt.Errorf("this machine's apt sources have no Debian %s kernel for %s: Debian 12 has 6.1 and 6.12, "+
		"or set %s to the path of a kernel", series, a.arch, KernelEnv)
}

func (a *archive) apt(dir, program string, args ...string) ([]byte, error) {
	cmd := exec.Command(program, append(args, a.options...)...)
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "LC_ALL=C")
	return output(cmd)
}

func unpackDeb(deb, root string) error {
	_, err := output(exec.Command("dpkg-deb", "-x", deb, root))
	return err
}

// output is cmd.Output with the program's complaint in the error.
func output(cmd *exec.Cmd) ([]byte, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", cmd.Args[0], err, bytes.TrimSpace(stderr.Bytes()))
	}
	return out, err
}
