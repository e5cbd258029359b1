package cma

import (
	"fmt"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/uverbs"
)

// pkeyIndex returns the place in the port's P_Key table of the partition that the
// cm_id's interface is in.
func (c *id) pkeyIndex() (index uint16, err error) {
	err = c.do(func(node *abi.CM, number abi.CMID) error {
		attr, err := node.InitQPAttr(number, uint8(uverbs.StateInit))
		index = attr.PKeyIndex
		return err
	})
	return index, err
}

// ownPKeyIndex is that of the adapter's own address, or else 0.
func (t *transport) ownPKeyIndex() (index uint16) {
	t.watching.Lock()
	defer t.watching.Unlock()
	if t.watch != nil {
		index, _ = t.watch.pkeyIndex() // checkPartition finds out if 0 is wrong
	}
	return index
}

// checkPartition refuses a look-up or a group that UD endpoints cannot reach, since a
// QP is in one partition.
func (c *id) checkPartition() error {
	wanted, err := c.pkeyIndex()
	if err != nil {
		return err
	}
	own, err := c.t.PKeyIndex()
	if err == nil && own != wanted {
		return fmt.Errorf("the address is in the partition at index %d of the P_Key table of %s, and UD endpoints in that at %d; "+
			"set Config.PKey: %w", wanted, c.t.where(), own, sys.ENETUNREACH)
	}
	return err
}
