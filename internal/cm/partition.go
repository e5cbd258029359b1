package cm

import (
	"fmt"
	"os"
	"slices"

	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
)

const (
	maxServiceLevel = 15
	// fullMember is the bit of a P_Key that is not part of the partition's number.
	fullMember = 0x8000
)

// foundPKey is where Config.PKey was, after so many port events.
type foundPKey struct {
	events uint64
	index  uint16
}

// checkFabric checks Config.ServiceLevel and Config.PKey. A port that is not active
// may still be given its partitions.
func (h *Host) checkFabric() error {
	if level := h.Config.ServiceLevel; level > maxServiceLevel {
		return fmt.Errorf("ServiceLevel is %d, and the most is %d: %w", level, maxServiceLevel, os.ErrInvalid)
	}
	if h.Config.PKey == fullMember {
		return fmt.Errorf("PKey %#x names no partition: %w", fullMember, os.ErrInvalid)
	}
	if h.Config.PKey == 0 || h.GIDs.CheckPort() != nil {
		return nil
	}
	_, err := h.PKeyIndex()
	return err
}

// PKeyIndex returns the place of the adapter's partition in the port's P_Key table.
// As the kernel does, it prefers full membership.
func (h *Host) PKeyIndex() (uint16, error) {
	key := h.Config.PKey
	if key == 0 && h.DefaultPKeyIndex != nil {
		return h.DefaultPKeyIndex(), nil
	}
	if key == 0 {
		return 0, nil
	}
	events := verbs.DeviceOf(h.Device).PortEvents()
	if last := h.pkey.Load(); last != nil && last.events == events {
		return last.index, nil
	}
	table, err := h.Device.PKeys(h.Port)
	if err != nil {
		return 0, err
	}
	for _, member := range [...]uint16{key | fullMember, key &^ fullMember} {
		if i := slices.Index(table, member); i >= 0 {
			h.pkey.Store(&foundPKey{events, uint16(i)})
			return uint16(i), nil
		}
	}
	table = slices.DeleteFunc(table, func(key uint16) bool { return key&^fullMember == 0 })
	return 0, fmt.Errorf("port %d of %s is not in the partition %#04x; its P_Keys are %#04x: %w",
		h.Port, h.Device.Name(), key, table, sys.ENETUNREACH)
}
