package image

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// wanted picks the modules that a guest gets, besides their dependencies. A whole distribution's
// worth would make every modprobe read a megabyte of index.
var wanted = regexp.MustCompile(`/(` +
	`drivers/infiniband/(core|sw)/.*|net/(sched|netfilter|8021q|bridge|ipv[46]/netfilter)/.*|` +
	`dummy|veth|bonding|macvlan|ipvlan|vxlan|vrf|ifb|tun|(inet|tcp|udp)_diag|` +
	`virtio_(pci|net|console)|9p|9pnet_virtio|overlay|crc32c?[-_]generic|rdma_rxe` +
	`)\.ko(\.\w+)?$`)

var moduleFile = regexp.MustCompile(`([^/]+)\.ko(\.\w+)?$`)

// A moduleSet copies modules into one flat directory and indexes them for modprobe.
type moduleSet struct {
	to      string
	paths   map[string]string   // every module of the kernel, by name
	needs   map[string][]string // the copied ones, each with all that it needs, in loading order
	aliases bytes.Buffer
}

func installModules(from, to string) error {
	set := moduleSet{to: to, paths: map[string]string{}, needs: map[string][]string{}}
	var builtin []byte
	if from != "" {
		err := filepath.WalkDir(from+"/", func(path string, _ fs.DirEntry, err error) error {
			if match := moduleFile.FindStringSubmatch(path); match != nil {
				set.paths[moduleName(match[1])] = path
			}
			return err
		})
		if err != nil {
			return err
		}
		builtin, err = os.ReadFile(filepath.Join(from, "modules.builtin"))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if set.paths["rdma_rxe"] == "" && !bytes.Contains(builtin, []byte("/rdma_rxe.ko")) {
			return errors.New("this kernel has no rdma_rxe module (CONFIG_RDMA_RXE)")
		}
	}
	for _, name := range slices.Sorted(maps.Keys(set.paths)) {
		if wanted.MatchString(set.paths[name]) {
			if err := set.add(name); err != nil {
				return err
			}
		}
	}
	return errors.Join(
		os.WriteFile(filepath.Join(to, "modules.dep"), set.dependencyIndex(), 0o644),
		os.WriteFile(filepath.Join(to, "modules.alias"), set.aliases.Bytes(), 0o644),
		os.WriteFile(filepath.Join(to, "modules.builtin"), builtin, 0o644))
}

func moduleName(name string) string { return strings.ReplaceAll(name, "-", "_") }

func (s *moduleSet) add(name string) error {
	if _, done := s.needs[name]; done {
		return nil
	}
	s.needs[name] = nil
	module, info, err := readModule(s.paths[name])
	if err != nil {
		return fmt.Errorf("module %s: %w", name, err)
	}
	for field := range strings.SplitSeq(info, "\x00") {
		switch key, value, _ := strings.Cut(field, "="); {
		case key == "alias":
			fmt.Fprintf(&s.aliases, "alias %s %s\n", value, name)
		case key == "depends" && value != "":
			for need := range strings.SplitSeq(moduleName(value), ",") {
				if err := s.add(need); err != nil {
					return err
				}
				for _, each := range append(slices.Clone(s.needs[need]), need) {
					if !slices.Contains(s.needs[name], each) {
						s.needs[name] = append(s.needs[name], each)
					}
				}
			}
		}
	}
	return os.WriteFile(filepath.Join(s.to, name+".ko"), module, 0o644)
}

// readModule returns a module, decompressed, and its .modinfo section.
func readModule(path string) (module []byte, info string, err error) {
	if module, err = os.ReadFile(path); err != nil {
		return nil, "", err
	}
	if module, err = decompress(module); err != nil {
		return nil, "", err
	}
	file, err := elf.NewFile(bytes.NewReader(module))
	if err != nil {
		return nil, "", err
	}
	section := file.Section(".modinfo")
	if section == nil {
		return nil, "", errors.New("no .modinfo section")
	}
	data, err := section.Data()
	return module, string(data), err
}

// dependencyIndex writes modules.dep, whose lines modprobe loads from right to left.
func (s *moduleSet) dependencyIndex() []byte {
	var index bytes.Buffer
	for _, name := range slices.Sorted(maps.Keys(s.needs)) {
		index.WriteString(name + ".ko:")
		for _, need := range slices.Backward(s.needs[name]) {
			index.WriteString(" " + need + ".ko")
		}
		index.WriteByte('\n')
	}
	return index.Bytes()
}

// LoadOrder lists the files in Modules that load the named modules, dependencies first. Names that
// the image lacks are taken to be built in.
func (im Image) LoadOrder(names ...string) ([]string, error) {
	index, err := os.ReadFile(filepath.Join(im.Modules(), "modules.dep"))
	if err != nil {
		return nil, err
	}
	var order []string
	for _, name := range names {
		for line := range strings.Lines(string(index)) {
			if !strings.HasPrefix(line, name+".ko:") {
				continue
			}
			for _, file := range slices.Backward(strings.Fields(strings.Replace(line, ":", "", 1))) {
				if !slices.Contains(order, file) {
					order = append(order, file)
				}
			}
		}
	}
	return order, nil
}
