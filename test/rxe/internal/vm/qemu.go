package vm

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/test/rxe/internal/image"
	"github.com/purerdma/purerdma/test/rxe/internal/remote"
)

const (
	memoryEnv  = "PURERDMA_MEMORY"
	cpusEnv    = "PURERDMA_CPUS"
	accelEnv   = "PURERDMA_ACCEL"
	cmdlineEnv = "PURERDMA_CMDLINE"
)

// kernelArgs trade hardening that a throw-away guest has no use for against emulated time, and
// make an oops end the guest. norandmaps matters most: QEMU translates a program anew for each
// address that it is loaded at. With maxcpus=1 no other CPU runs the code that the kernel patches
// while it boots, which QEMU gets wrong now and then; init.sh starts the other CPUs.
const kernelArgs = "loglevel=5 oops=panic panic=-1 maxcpus=1 " +
	"norandmaps nokaslr mitigations=off rodata=off init_on_alloc=0 randomize_kstack_offset=off " +
	"audit=0 apparmor=0 cryptomgr.notests initcall_blacklist=jent_mod_init swiotlb=noforce " +
	"dummy.numdummies=0 bonding.max_bonds=0"

var platforms = map[string]struct{ program, debian, machine, cpu, kernelArgs string }{
	"amd64": {
		program: "qemu-system-x86_64", debian: "qemu-system-x86", machine: "pc,usb=off,smm=off,vmport=off",
		// This is x86-64-v2 with AES. With "max", copies use "rep movsb", which QEMU runs a byte at a time.
		cpu:        "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+aes,+pclmulqdq,+rdrand,+rdtscp,+arat",
		kernelArgs: "console=ttyS0 tsc=reliable no_timer_check i8042.noaux i8042.nokbd",
	},
	"arm64": {
		program: "qemu-system-aarch64", debian: "qemu-system-arm", machine: "virt,gic-version=max",
		// "max" has pointer authentication, which is very slow to emulate.
		cpu:        "neoverse-n1",
		kernelArgs: "console=ttyAMA0",
	},
}

// Check returns an error that wraps image.ErrNotPrepared unless this machine can boot im.
func Check(im image.Image) error {
	platform := platforms[im.Arch]
	if _, err := exec.LookPath(platform.program); err != nil {
		return fmt.Errorf("the guest is %w: %s is missing (Debian's package %s)", image.ErrNotPrepared, platform.program, platform.debian)
	}
	return im.Check()
}

// A machine is one running QEMU.
type machine struct {
	cmd     *exec.Cmd
	ended   <-chan struct{}
	console *console
}

// boot starts QEMU with a serial port on each socket of ports, and an interface on wire unless that
// is nil. The guest has no other way out.
func (j *Job) boot(s side, ports map[string]*os.File, wire *os.File) (*machine, error) {
	initramfs, err := j.initramfs(s)
	if err != nil {
		return nil, err
	}
	defer initramfs.Close()
	memory, err := setting(memoryEnv, 4096)
	if err != nil {
		return nil, err
	}
	cpus, err := setting(cpusEnv, 2)
	if err != nil {
		return nil, err
	}

	platform := platforms[j.Image.Arch]
	accel, cpu := "tcg,thread=multi", platform.cpu
	if useKVM(j.Image.Arch) {
		accel, cpu = "kvm", "host"
	}
	cmd := exec.Command(platform.program)
	add := func(args ...string) { cmd.Args = append(cmd.Args, args...) }
	pass := func(file *os.File) string {
		cmd.ExtraFiles = append(cmd.ExtraFiles, file)
		return strconv.Itoa(2 + len(cmd.ExtraFiles))
	}
	add("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio",
		"-machine", platform.machine, "-accel", accel, "-cpu", cpu, "-smp", cpus, "-m", memory,
		"-kernel", j.Image.Kernel(), "-initrd", "/proc/self/fd/"+pass(initramfs),
		"-append", strings.Join([]string{kernelArgs, platform.kernelArgs, "hostname=" + string(s), os.Getenv(cmdlineEnv)}, " "),
		"-fsdev", "local,id=host,path=/,security_model=none,readonly=on,multidevs=remap",
		"-device", "virtio-9p-pci,fsdev=host,mount_tag=host",
		"-device", "virtio-serial-pci,max_ports=3")
	for name, socket := range ports {
		add("-chardev", "socket,id="+name+",fd="+pass(socket), "-device", "virtserialport,chardev="+name+",name="+name)
	}
	if wire != nil {
		mac := map[side]string{mainSide: "02:00:00:00:00:01", peerSide: "02:00:00:00:00:02"}[s]
		add("-netdev", "socket,id=wire,fd="+pass(wire), "-device", "virtio-net-pci,netdev=wire,romfile=,rx_queue_size=1024,mac="+mac)
	}

	m := &machine{cmd: cmd, console: &console{side: s}}
	cmd.Stdout, cmd.Stderr = m.console, m.console
	if m.ended, err = remote.StartBound(cmd); err != nil {
		return nil, err
	}
	return m, nil
}

// stop ends the machine. It has no disk, so there is nothing to shut down.
func (m *machine) stop() {
	_ = m.cmd.Process.Kill()
	<-m.ended
}

// setting returns the number in the environment, else standard.
func setting(env string, standard int) (string, error) {
	if text := os.Getenv(env); text != "" {
		if n, err := strconv.Atoi(text); err != nil || n <= 0 {
			return "", fmt.Errorf("%s=%s is not a positive number", env, text)
		}
		return text, nil
	}
	return strconv.Itoa(standard), nil
}

// useKVM also asks the CPU, since some sandboxes offer a /dev/kvm on which guests hang.
func useKVM(arch string) bool {
	if accel := os.Getenv(accelEnv); accel != "" || arch != runtime.GOARCH {
		return accel == "kvm"
	}
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo")
	return unix.Access("/dev/kvm", unix.R_OK|unix.W_OK) == nil && regexp.MustCompile(`\b(vmx|svm)\b`).Match(cpuinfo)
}
