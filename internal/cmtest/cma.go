package cmtest

import "github.com/purerdma/purerdma/cma"

// CMA is the row of the kernel's rdma_cm.
var CMA = Manager{"cma", func(device string, opts Options) (Adapter, error) {
	a, err := cma.Open(device, &cma.Config{HandshakeTimeout: opts.HandshakeTimeout, Logger: opts.Logger})
	if err != nil {
		return nil, err
	}
	return cmaAdapter{a}, nil
}}

func init() { Managers = append(Managers, CMA) }

type cmaAdapter struct{ *cma.Adapter }

func (a cmaAdapter) Listen(address string) (Listener, error) {
	return wrapListener[*cma.Request](a.Adapter.Listen(address))
}

func (a cmaAdapter) Stats() Stats {
	s := a.Adapter.Stats()
	return Stats{s.Handshakes, s.Objects, s.DatagramsDropped}
}
