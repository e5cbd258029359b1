package main

import (
	"context"

	"github.com/purerdma/purerdma/cma"
	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/ucm"
)

var managerNames = []string{"scm", "cma", "ucm"}

// open opens the device that the options name or, for a client, imply.
func open(ctx context.Context, o *options) (manager.Adapter, error) {
	switch o.manager {
	case "cma":
		return openWith(ctx, o, cma.Open, cma.OpenFor, &cma.Config{Port: o.devicePort, GIDIndex: o.gidIndex, Logger: o.logger})
	case "ucm":
		return openWith(ctx, o, ucm.Open, ucm.OpenFor, &ucm.Config{Port: o.devicePort, GIDIndex: o.gidIndex, Logger: o.logger})
	}
	return openWith(ctx, o, scm.Open, scm.OpenFor, &scm.Config{Port: o.devicePort, GIDIndex: o.gidIndex, Logger: o.logger})
}

func openWith[Config any, A interface{ Manager() manager.Adapter }](ctx context.Context, o *options,
	byName func(string, Config) (A, error), byRoute func(context.Context, string, Config) (A, error), cfg Config,
) (_ manager.Adapter, err error) {
	var a A
	if o.device == "" && o.host != "" {
		a, err = byRoute(ctx, o.address(), cfg)
	} else {
		a, err = byName(o.device, cfg)
	}
	if err != nil {
		return nil, err
	}
	return a.Manager(), nil
}
