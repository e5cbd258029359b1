package connectx

import (
	"errors"
	"strconv"
)

// portCounters are a few of a port's counters in sysfs.
type portCounters struct {
	linkDowned, writes, reads, atomics, outOfBuffer, ackTimeouts uint64
}

// publishCounters writes the files, which cannot compute their text when they are read.
func (p *port) publishCounters() error {
	files := map[string]string{}
	for name, value := range map[string]uint64{
		"counters/link_downed":              p.counters.linkDowned,
		"hw_counters/rx_write_requests":     p.counters.writes,
		"hw_counters/rx_read_requests":      p.counters.reads,
		"hw_counters/rx_atomic_requests":    p.counters.atomics,
		"hw_counters/out_of_buffer":         p.counters.outOfBuffer,
		"hw_counters/local_ack_timeout_err": p.counters.ackTimeouts,
		"hw_counters/lifespan":              10, // a setting, in milliseconds
	} {
		files[name] = strconv.FormatUint(value, 10)
	}
	return writeFiles(p.sysfs(), files)
}

func (m *model) publishCounters() (err error) {
	for _, d := range m.devices {
		for _, p := range d.ports {
			if d.state != removed {
				err = errors.Join(err, p.publishCounters())
			}
		}
	}
	return err
}
