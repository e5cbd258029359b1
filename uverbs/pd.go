package uverbs

import (
	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/verbs"
)

type pdRef = verbs.PDRef

// PD is a protection domain. A QP, and so its peer, can reach only the memory
// registered in the QP's own PD.
type PD struct {
	pdRef
	obj object
}

// NewPD makes a protection domain.
func (d *Device) NewPD() (*PD, error) {
	pd := new(PD)
	err := d.create(&pd.obj, pd, abi.ObjectPD, nil, func() (err error) {
		pd.obj.handle, err = d.provider.NewPD()
		return err
	})
	if err != nil {
		return nil, err
	}
	return pd, nil
}

// Device returns the device that the PD belongs to.
func (pd *PD) Device() *Device { return pd.obj.dev }

// Close frees the PD. It fails with EBUSY while an object made from it is open.
func (pd *PD) Close() error {
	verbs.PDOf(&pd.pdRef).CloseCache()
	return pd.obj.Close()
}

func (pd *PD) destroy() error { return pd.obj.destroyHandle() }
func (*PD) release()          {}

// create makes an object that belongs to the PD.
func (pd *PD) create(o *object, self resource, kind abi.Object, build func() error, others ...*object) error {
	return pd.obj.dev.create(o, self, kind, append(others, &pd.obj), build)
}
