package connectx

import (
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// maxKept bounds the lists that a program may never take.
const maxKept = 1000

// A model is the kernel, the devices and the fabric between them.
type model struct {
	config  Config
	devices []*device
	files   sync.Map // inode to *context or *eventFile, for use without mu

	// mu guards everything below and all that the devices and contexts hold.
	// The device carries out a whole message under it.
	mu          sync.Mutex
	processes   map[int]*process
	contexts    []*context
	lastContext int
	eventFiles  map[int32]*eventFile // by the model's descriptor
	closeWatch  int                  // an epoll that reports event files without a reader
	violations  []string
	leaks       []Usage
	drops       map[string]int
	tracing     bool
	events      []Event
	buffer      []byte // for payloads
	faults
	poller
}

func newModel(config Config) (*model, error) {
	if len(config.Devices) == 0 {
		config.Devices = []LinkLayer{RoCE, InfiniBand}
	}
	m := &model{
		config: config, processes: map[int]*process{}, eventFiles: map[int32]*eventFile{},
		drops: map[string]int{}, buffer: make([]byte, 256<<10),
	}
	m.poller = poller{mode: Running, wake: make(chan struct{}, 1), lastBusy: time.Now(), failed: map[*qp]bool{}, backlogged: map[*eventFile]bool{}}
	m.resetFaults()
	defer unix.Umask(unix.Umask(0o022))
	err := coverHost()
	if err != nil {
		return nil, err
	}
	err = netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}})
	if err != nil {
		return nil, fmt.Errorf("bring lo up: %w", err)
	}
	for i, layer := range config.Devices {
		d, err := newDevice(m, i, layer)
		if err != nil {
			return nil, err
		}
		m.devices = append(m.devices, d)
	}
	m.closeWatch, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, err
	}
	control, err := net.Listen("unix", socketPath)
	if err != nil {
		return nil, err
	}
	go m.serveControl(control)
	return m, os.Chmod(socketPath, 0o666)
}

// violation reports a fault that only a provider can make, and that a device
// would refuse or mishandle.
func (m *model) violation(format string, args ...any) {
	if len(m.violations) < maxKept {
		text := fmt.Sprintf(format, args...)
		m.violations = append(m.violations, text)
		logf("violation: %s", text)
	}
}

// take empties a list or a map and returns what it held.
func take[T any](from *T, empty T) T {
	taken := *from
	*from = empty
	return taken
}
