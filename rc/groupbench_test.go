package rc_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

// A ring is connections between two groups.
type ring struct {
	clients, servers *rc.Group
	ends             []*rc.Endpoint // the clients
}

func newRing(b *testing.B, connections int) *ring {
	dev, cfg := openBareOn(b, device.Require(b)), &rc.GroupConfig{RecvBuffers: 2047}
	r := &ring{clients: newGroupOn(b, dev.pd, cfg), servers: newGroupOn(b, dev.pd, cfg)}
	for range connections {
		client, _ := dev.couple(b, in(r.clients), in(r.servers))
		r.ends = append(r.ends, client)
	}
	return r
}

// send is for a member that has one message in flight at most, and so has room.
func send(e *rc.Endpoint, p []byte) error {
	sent, err := e.TrySend(p)
	if !sent && err == nil {
		err = errors.New("the send queue is full")
	}
	return err
}

// run makes count round trips of 64 bytes, with one in flight on each connection.
func (r *ring) run(ctx context.Context, count int) error {
	served := start(func() error {
		for left, events := count, make([]rc.Event, 64); left > 0; {
			n, err := r.servers.Wait(ctx, events)
			for i := range n {
				err = errors.Join(err, send(events[i].Endpoint, events[i].Data))
			}
			if left -= n; err != nil {
				return err
			}
		}
		return nil
	})
	p, events := make([]byte, 64), make([]rc.Event, 64)
	sent := min(count, len(r.ends))
	for _, e := range r.ends[:sent] {
		if err := send(e, p); err != nil {
			return err
		}
	}
	for answered := 0; answered < count; {
		n, err := r.clients.Wait(ctx, events)
		for i := 0; i < n && sent < count; i, sent = i+1, sent+1 {
			err = errors.Join(err, send(events[i].Endpoint, p))
		}
		if answered += n; err != nil {
			return err
		}
	}
	return served()
}

// timeTrips times b.N round trips, after one on each connection.
func timeTrips(b *testing.B, connections int, run func(count int) error) {
	require.NoError(b, run(connections))
	b.Run(fmt.Sprint(connections), func(b *testing.B) {
		b.ReportAllocs()
		before := cmtest.CPUTime(b)
		require.NoError(b, run(b.N))
		b.ReportMetric(float64(cmtest.CPUTime(b)-before)/float64(b.N), "cpu-ns/echo")
		b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "echoes/s")
	})
}

// BenchmarkBusyConnections echoes on 1,000 connections that each have a message in flight.
// Both ends are served alike: by one goroutine, or by one for each endpoint with no group.
func BenchmarkBusyConnections(b *testing.B) {
	const connections = 1000
	b.Run("group", func(b *testing.B) {
		r := newRing(b, connections)
		timeTrips(b, connections, func(count int) error { return r.run(b.Context(), count) })
	})
	b.Run("goroutines", func(b *testing.B) {
		dev := openBareOn(b, device.Require(b))
		var clients []*rc.Endpoint
		for range connections {
			client, server := dev.couple(b, nil, nil)
			clients = append(clients, client)
			go func() { _ = echoMessages(b.Context(), server) }() // it ends with the context
			b.Cleanup(func() { require.NoError(b, errors.Join(client.Close(), server.Close())) })
		}
		timeTrips(b, connections, func(count int) error {
			var started atomic.Int64
			return together(connections, func(i int) (err error) {
				for p := make([]byte, 64); err == nil && started.Add(1) <= int64(count); {
					err = errors.Join(clients[i].Send(b.Context(), p), errOf(clients[i].Recv(b.Context(), p)))
				}
				return err
			})
		})
	})
}

// BenchmarkEvent sends batches of 50 messages, round 100 of a group's members or round all.
// Its ns/event is the median time of Wait for messages that have arrived, so the device
// has no part in it.
func BenchmarkEvent(b *testing.B) {
	for _, members := range []int{100, 1000, 10_000} {
		b.Run(fmt.Sprint(members), func(b *testing.B) {
			r := newRing(b, members)
			b.Run("100 active", func(b *testing.B) { r.timeEvents(b, r.ends[:100]) })
			b.Run("all active", func(b *testing.B) { r.timeEvents(b, r.ends) })
		})
	}
}

func (r *ring) timeEvents(b *testing.B, active []*rc.Endpoint) {
	p, events := make([]byte, 64), make([]rc.Event, 50)
	var took []time.Duration
	for first := 0; b.Loop(); first = (first + len(events)) % len(active) {
		batch := active[first:][:len(events)]
		for _, e := range batch {
			require.NoError(b, send(e, p))
		}
		for _, e := range batch {
			require.NoError(b, e.Flush(b.Context()))
		}
		start := time.Now()
		for left := len(events); left > 0; {
			left -= must(r.servers.Wait(b.Context(), events))
		}
		took = append(took, time.Since(start))
	}
	slices.Sort(took)
	b.ReportMetric(float64(took[len(took)/2])/float64(len(events)), "ns/event")
}
