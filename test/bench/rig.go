package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/uverbs"
)

const (
	foreignAttempts = 3
	// Each run has a port of its own, below the ephemeral ones.
	firstPort, portCount = 20000, 8000
)

// rig is the machine that the trials run on.
type rig struct {
	settings
	self, device, netdev string
	gid                  uverbs.GIDEntry
	registry             string // uDAPL's list of providers
	port                 int    // of the current run
}

func newRig(s settings) (_ *rig, err error) {
	r := &rig{settings: s, port: firstPort}
	if r.self, err = os.Executable(); err != nil {
		return nil, err
	}
	a, err := scm.Open("", nil)
	if err != nil {
		return nil, err
	}
	defer a.Close()
	if r.gid, err = a.DefaultGID(); err != nil {
		return nil, err
	}
	link, err := net.InterfaceByIndex(r.gid.Ifindex)
	if err != nil {
		return nil, err
	}
	r.device, r.netdev = a.Device().Name(), link.Name
	// Go raises this limit for itself, but for its children only once it is set.
	var files unix.Rlimit
	if err := errors.Join(unix.Getrlimit(unix.RLIMIT_NOFILE, &files), unix.Setrlimit(unix.RLIMIT_NOFILE, &files)); err != nil {
		return nil, err
	}
	registry, err := os.CreateTemp("", "dat.conf")
	if err != nil {
		return nil, err
	}
	r.registry = registry.Name()
	const provider = "%s u2.0 nonthreadsafe default %s dapl.2.0 \"%s %d\" \"\"\n"
	_, err = fmt.Fprintf(registry, provider+provider+provider,
		"scm", "libdaploscm.so.2", r.device, a.Port(), "ucm", "libdaploucm.so.2", r.device, a.Port(), "cma", "libdaplofa.so.2", r.netdev, 0)
	if err = errors.Join(err, registry.Close()); err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *rig) close() { _ = os.Remove(r.registry) }

func (r *rig) heading(took time.Duration) string {
	var system unix.Utsname
	_ = unix.Uname(&system) // fails only for a bad pointer
	return fmt.Sprintf("\n### Linux %s, %s, %d CPUs, %s\n\nMedians, with the least and greatest. Our speed is taken against the other's in the same round, and above 1x ours is faster. "+
		"Measured on %s in %v.\n", unix.ByteSliceToString(system.Release[:]), runtime.GOARCH, runtime.NumCPU(), runtime.Version(),
		r.device, took.Round(time.Second))
}

func (r *rig) expand(t *trial, line string) []string {
	variables := map[string]string{
		"PINGPONG": r.program, "SELF": r.self, "DEVICE": r.device, "GID": strconv.Itoa(r.gid.Index),
		"ADDR": r.gid.GID.String(), "PORT": strconv.Itoa(r.port), "TIMEOUT": r.timeout.String(),
		"COUNT": strconv.Itoa(t.count), "SHIM": r.shim,
	}
	args := strings.Fields(line)
	for i := range args {
		args[i] = os.Expand(args[i], func(name string) string { return variables[name] })
	}
	return args
}

func (r *rig) attempt(ctx context.Context, t *trial) (figures, error) {
	for attempt := 1; ; attempt++ {
		got, err := r.run(ctx, t)
		if err == nil || !t.foreign || attempt == foreignAttempts || ctx.Err() != nil || errors.Is(err, exec.ErrNotFound) {
			return got, err
		}
		log.Printf("  %s, attempt %d: %v", t.name, attempt, err)
	}
}

// run returns only when both processes have ended, so that their clean-up does
// not slow the next run.
func (r *rig) run(ctx context.Context, t *trial) (figures, error) {
	limit := r.timeout
	if t.slow {
		limit *= 10
	}
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("it has not ended after %v", limit))
	defer cancel()
	r.port = firstPort + (r.port+1)%portCount
	env := append([]string{"DAT_OVERRIDE=" + r.registry, "DAPL_SCM_NETDEV=" + r.netdev}, r.expand(t, strings.Join(t.env, " "))...)
	var server *process
	if t.server != "" {
		var err error
		if server, err = start(ctx, r.expand(t, t.server), env); err != nil {
			return nil, err
		}
		defer func() {
			cancel()
			<-server.ended
		}()
		if err := server.await(ctx, func() (bool, error) { return t.ready(ctx, r, server.stderr.String()) }); err != nil {
			return nil, err
		}
	}
	client, err := start(ctx, r.expand(t, t.client), env)
	if err != nil {
		return nil, err
	}
	if err = client.wait(ctx); server != nil {
		if err != nil {
			return nil, fmt.Errorf("%w\nthe server said: %s", err, server.said())
		}
		err = server.wait(ctx)
	}
	if err != nil {
		return nil, err
	}
	got, err := t.parse(client.stdout.String())
	if err != nil {
		return nil, fmt.Errorf("%w: %s", err, client.said())
	}
	return got, nil
}

// listensOnTCP looks and does not connect, since a C tool serves only one client.
func listensOnTCP(port int) (bool, error) {
	table, err := os.ReadFile("/proc/net/tcp")
	table6, _ := os.ReadFile("/proc/net/tcp6") // there may be no IPv6
	return regexp.MustCompile(fmt.Sprintf(`:%04X 0+:0000 0A`, port)).Match(append(table, table6...)), err
}

func listensOnRDMA(ctx context.Context, r *rig, _ string) (bool, error) {
	ids, err := exec.CommandContext(ctx, "rdma", "resource", "show", "cm_id").Output()
	return regexp.MustCompile(fmt.Sprintf(`state LISTEN .*:%d\b`, r.port)).Match(ids), err
}
