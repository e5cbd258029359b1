// Package image keeps the guests' kernels, modules and shell in a cache outside the checkout.
package image

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
)

const (
	// KernelEnv chooses the kernel: a Debian series such as 6.1, or a path.
	KernelEnv = "PURERDMA_KERNEL"
	// CacheEnv moves the cache.
	CacheEnv = "PURERDMA_CACHE"

	defaultSeries = "6.12"
	// layout changes whenever Prepare's output does, so that an older cache is not booted.
	layout = "v1"
)

// ErrNotPrepared reports that the cache lacks the image.
var ErrNotPrepared = errors.New("not prepared")

var seriesPattern = regexp.MustCompile(`^\d+\.\d+$`)

// An Image is one kernel for one architecture, with what it takes to boot it.
type Image struct {
	Source string // a Debian series, or the absolute path of a kernel image or package
	Arch   string // amd64 or arm64
	dir    string
}

// Choose names an image, prepared or not. An empty kernel means KernelEnv or the default, and an
// empty arch this machine's.
func Choose(kernel, arch string) (Image, error) {
	if kernel == "" {
		kernel = os.Getenv(KernelEnv)
	}
	if kernel == "" {
		kernel = defaultSeries
	}
	if arch == "" {
		arch = runtime.GOARCH
	}
	if arch != "amd64" && arch != "arm64" {
		return Image{}, fmt.Errorf("there is no guest for %s: use amd64 or arm64", arch)
	}
	cache, err := cacheDir()
	if err != nil {
		return Image{}, err
	}
	key := kernel
	if !seriesPattern.MatchString(kernel) {
		info, err := os.Stat(kernel)
		if err != nil || !info.Mode().IsRegular() {
			return Image{}, fmt.Errorf("kernel %q is neither a series such as %s nor a file", kernel, defaultSeries)
		}
		if kernel, err = filepath.Abs(kernel); err != nil {
			return Image{}, err
		}
		sum := sha256.Sum256(fmt.Appendf(nil, "%s %d %d", kernel, info.Size(), info.ModTime().UnixNano()))
		key = fmt.Sprintf("own-%x", sum[:8])
	}
	return Image{Source: kernel, Arch: arch, dir: filepath.Join(cache, layout, arch+"-"+key)}, nil
}

func cacheDir() (string, error) {
	if dir := os.Getenv(CacheEnv); dir != "" {
		return filepath.Abs(dir)
	}
	dir, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("%w: set %s to a directory for the guest", err, CacheEnv)
	}
	return filepath.Join(dir, "purerdma"), nil
}

// Kernel is the file that QEMU boots.
func (im Image) Kernel() string { return filepath.Join(im.dir, "kernel") }

// Busybox is a static shell with its tools.
func (im Image) Busybox() string { return filepath.Join(im.dir, "busybox") }

// Modules is a directory in the form of /lib/modules/RELEASE.
func (im Image) Modules() string { return filepath.Join(im.dir, "modules") }

// Check returns an error that wraps ErrNotPrepared unless the image is in the cache.
func (im Image) Check() error {
	if _, err := os.Stat(im.Kernel()); err != nil {
		return fmt.Errorf("the %s guest with kernel %s is %w", im.Arch, im.Source, ErrNotPrepared)
	}
	return nil
}

// Prepare puts the image in the cache unless it is there, and tells log what it fetches. The
// image appears whole or not at all, so several processes may prepare it at once.
func (im Image) Prepare(log io.Writer) error {
	if im.Check() == nil {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(im.dir), 0o755); err != nil {
		return err
	}
	work, err := os.MkdirTemp(filepath.Dir(im.dir), "preparing-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(work) }()

	_, _ = fmt.Fprintf(log, "preparing the %s guest with kernel %s in %s\n", im.Arch, im.Source, im.dir)
	staged := Image{Source: im.Source, Arch: im.Arch, dir: filepath.Join(work, "image")}
	if err := staged.build(work, log); err != nil {
		return fmt.Errorf("preparing kernel %s: %w", im.Source, err)
	}
	if err := os.Rename(staged.dir, im.dir); err != nil && im.Check() != nil {
		return err
	}
	return nil
}

func (im Image) build(work string, log io.Writer) error {
	if err := os.MkdirAll(im.Modules(), 0o755); err != nil {
		return err
	}
	debian := &archive{arch: im.Arch, work: work, log: log}
	kernel, err := im.unpackKernel(debian, filepath.Join(work, "kernel"))
	if err != nil {
		return err
	}
	if err := installKernel(kernel, im.Kernel()); err != nil {
		return err
	}
	if err := installModules(modulesOf(kernel), im.Modules()); err != nil {
		return err
	}
	root := filepath.Join(work, "busybox")
	if err := debian.unpack(root, func() (string, error) { return "busybox-static", nil }); err != nil {
		return err
	}
	busybox, err := findOne(root, "bin/busybox", "usr/bin/busybox")
	if err != nil {
		return err
	}
	return os.Rename(busybox, im.Busybox())
}

// unpackKernel returns the path of the kernel's image, unpacking its package into root if it has one.
func (im Image) unpackKernel(debian *archive, root string) (string, error) {
	var err error
	switch {
	case seriesPattern.MatchString(im.Source):
		err = debian.unpack(root, func() (string, error) { return debian.kernelPackage(im.Source) })
	case filepath.Ext(im.Source) == ".deb":
		err = unpackDeb(im.Source, root)
	default:
		return im.Source, nil
	}
	if err != nil {
		return "", err
	}
	return findOne(root, "boot/vmlinuz-*")
}

func findOne(root string, patterns ...string) (string, error) {
	for _, pattern := range patterns {
		if found, _ := filepath.Glob(filepath.Join(root, pattern)); len(found) > 0 {
			return found[0], nil
		}
	}
	return "", fmt.Errorf("the package holds no %s", patterns[0])
}
