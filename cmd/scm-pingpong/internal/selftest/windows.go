package selftest

import "github.com/purerdma/purerdma/uverbs"

// rebindWindow replaces a type 1 window's key by binding it again.
func rebindWindow(p *pair) error {
	return p.useWindow(uverbs.MWType1, func(uint32) error { return nil })
}

func invalidateLocally(p *pair) error {
	return p.useWindow(uverbs.MWType2, func(key uint32) error {
		return p.execute(p.remote, uverbs.SendRequest{Op: uverbs.OpLocalInvalidate, RKey: key})
	})
}

func invalidateRemotely(p *pair) error {
	return p.useWindow(uverbs.MWType2, func(key uint32) error {
		return p.exchange(message{op: uverbs.OpSendInvalidate, size: 40, key: key})
	})
}

// useWindow binds a window, moves data through it and releases it, twice. A
// type 2 window can be bound again only if release has worked. On RC, which
// reports a refusal, the key that has been withdrawn must then be refused.
func (p *pair) useWindow(kind uverbs.MWType, release func(key uint32) error) error {
	mw, err := p.pd.NewMW(kind)
	if err := p.own(mw, err); err != nil {
		return err
	}
	isRC := p.local.qp.Type() == uverbs.RC
	bind := uverbs.Bind{MW: mw, MR: p.remote.mr, Length: memorySize, Access: uverbs.AccessRemoteWrite | uverbs.AccessRemoteRead, NewKey: mw.RKey()}
	for range 2 {
		bind.Key, bind.NewKey = bind.NewKey, uverbs.NextKey(bind.NewKey)
		err = p.execute(p.remote, uverbs.SendRequest{Op: uverbs.OpBindMW, Bind: &bind})
		if err == nil {
			err = p.exchange(message{op: uverbs.OpWrite, size: p.mtu + 9, key: bind.NewKey})
		}
		if err == nil && isRC {
			err = p.exchange(message{op: uverbs.OpRead, size: p.mtu + 9, key: bind.NewKey})
		}
		if err == nil {
			err = release(bind.NewKey)
		}
		if err != nil {
			return err
		}
	}
	if !isRC {
		return nil
	}
	withdrawn := bind.NewKey
	if kind == uverbs.MWType1 {
		withdrawn = bind.Key
	}
	return p.mustFail(p.prepare(message{op: uverbs.OpWrite, size: 8, key: withdrawn}), uverbs.StatusRemoteAccess)
}
