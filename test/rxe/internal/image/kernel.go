package image

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// installKernel copies a kernel, unpacked if it can be: an emulated CPU takes seconds to do that.
func installKernel(from, to string) error {
	kernel, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	if unpacked, err := decompress(bzImagePayload(kernel)); err == nil && hasPVHEntry(unpacked) {
		kernel = unpacked
	}
	return os.WriteFile(to, kernel, 0o644)
}

// bzImagePayload finds the compressed kernel by the x86 boot protocol's header. It returns nil for
// any other kind of file.
func bzImagePayload(image []byte) []byte {
	const setupSectors, magic, payloadOffset, payloadLength, sizeTrailer = 0x1f1, 0x202, 0x248, 0x24c, 4
	if len(image) < payloadLength+4 || string(image[magic:magic+4]) != "HdrS" {
		return nil
	}
	start := (int(image[setupSectors])+1)*512 + int(binary.LittleEndian.Uint32(image[payloadOffset:]))
	end := start + int(binary.LittleEndian.Uint32(image[payloadLength:])) - sizeTrailer
	if end < start || end > len(image) {
		return nil
	}
	return image[start:end]
}

// hasPVHEntry looks for the note without which QEMU cannot boot an ELF kernel.
func hasPVHEntry(kernel []byte) bool {
	file, err := elf.NewFile(bytes.NewReader(kernel))
	if err != nil || file.Section(".notes") == nil {
		return false
	}
	notes, err := file.Section(".notes").Data()
	return err == nil && bytes.Contains(notes, []byte("\x12\x00\x00\x00Xen\x00"))
}

// decompress undoes xz, zstd or gzip, and returns anything else as it is.
func decompress(data []byte) ([]byte, error) {
	for magic, program := range map[string]string{"\xfd7zXZ": "xz", "\x28\xb5\x2f\xfd": "zstd", "\x1f\x8b": "gzip"} {
		if bytes.HasPrefix(data, []byte(magic)) {
			cmd := exec.Command(program, "-dc")
			cmd.Stdin = bytes.NewReader(data)
			return output(cmd)
		}
	}
	return data, nil
}

// modulesOf maps ROOT/boot/vmlinuz-RELEASE to ROOT/lib/modules/RELEASE. It returns "" for a kernel
// without such a directory, which must have everything built in.
func modulesOf(kernel string) string {
	_, release, ok := strings.Cut(filepath.Base(kernel), "-")
	if !ok {
		return ""
	}
	for _, lib := range []string{"lib", "usr/lib"} {
		dir := filepath.Join(filepath.Dir(kernel), "..", lib, "modules", release)
		if _, err := os.Stat(dir); err == nil {
			return dir
		}
	}
	return ""
}
