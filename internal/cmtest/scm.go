package cmtest

import "github.com/purerdma/purerdma/scm"

// SCM is the socket connection manager's row.
var SCM = Manager{"scm", func(device string, opts Options) (Adapter, error) {
	a, err := scm.Open(device, &scm.Config{HandshakeTimeout: opts.HandshakeTimeout, Logger: opts.Logger})
	if err != nil {
		return nil, err
	}
	return scmAdapter{a}, nil
}}

func init() { Managers = append(Managers, SCM) }

type scmAdapter struct{ *scm.Adapter }

func (a scmAdapter) Listen(address string) (Listener, error) {
	return wrapListener[*scm.Request](a.Adapter.Listen(address))
}

func (a scmAdapter) Stats() Stats {
	s := a.Adapter.Stats()
	return Stats{s.Handshakes, s.Objects, s.DatagramsDropped}
}
