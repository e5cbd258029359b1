package rc_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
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

// run makes count round trips of 64 bytes, so many at a time, on each connection in turn.
func (r *ring) run(ctx context.Context, count, atATime int) error {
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
	for sent, answered := 0, 0; answered < count; {
		for ; sent < min(answered+atATime, count); sent++ {
			if err := send(r.ends[sent%len(r.ends)], p); err != nil {
				return err
			}
		}
		n, err := r.clients.Wait(ctx, events)
		if answered += n; err != nil {
			return err
		}
	}
	return served()
}

// timeTrips times b.N round trips, after one on each connection.
func timeTrips(b *testing.B, name string, connections int, run func(count int) error) {
	require.NoError(b, run(connections))
	b.Run(name, func(b *testing.B) {
		b.ReportAllocs()
		require.NoError(b, run(b.N))
		b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "echoes/s")
	})
}

// BenchmarkBusyConnections echoes on 1,000 connections that each have a message in flight.
// Both ends are served alike: by one goroutine, or by one for each endpoint with no group.
func BenchmarkBusyConnections(b *testing.B) {
	const connections = 1000
	b.Run("group", func(b *testing.B) {
		r := newRing(b, connections)
		timeTrips(b, "1000", connections, func(count int) error { return r.run(b.Context(), count, connections) })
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
		timeTrips(b, "1000", connections, func(count int) error {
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

// BenchmarkMembers has the same traffic, 50 messages at a time, go round ever more members.
func BenchmarkMembers(b *testing.B) {
	for _, members := range []int{100, 1000, 10_000} {
		b.Run(fmt.Sprint(members), func(b *testing.B) {
			r := newRing(b, members)
			timeTrips(b, "echo", members, func(count int) error { return r.run(b.Context(), count, 50) })
		})
	}
}
