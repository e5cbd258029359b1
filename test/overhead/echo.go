package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"
	"time"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/uverbs"
)

// echoesOfGroup starts one goroutine that echoes on all members of a group.
func echoesOfGroup(connections, count int) (*series, error) {
	group, ends, err := newGroup(connections)
	if err != nil {
		return nil, err
	}
	go func() {
		for events := make([]rc.Event, eventBatch); ; {
			n, err := group.Wait(context.Background(), events)
			if err != nil {
				log.Fatal(err)
			}
			for i := range events[:n] {
				if sent, err := events[i].Endpoint.TrySend(events[i].Data); !sent || len(events[i].Data) != messageSize {
					log.Fatal(wrongResult(len(events[i].Data), err))
				}
			}
		}
	}()
	return echoes("One goroutine and a group", ends, count)
}

// echoesOfGoroutines starts a goroutine for each endpoint, which is in no group.
func echoesOfGoroutines(name string, connections, count int, wait uverbs.WaitMode) (*series, error) {
	r, err := newRig()
	if err != nil {
		return nil, err
	}
	endpoints, ends, err := r.selfConnected(connections, &rc.Config{Wait: wait})
	if err != nil {
		return nil, err
	}
	for _, e := range endpoints {
		go func() {
			for ctx, message := context.Background(), make([]byte, messageSize); ; {
				n, err := e.Recv(ctx, message)
				if err = errors.Join(err, e.Send(ctx, message[:n])); err != nil || n != messageSize {
					log.Fatal(wrongResult(n, err))
				}
			}
		}()
	}
	return echoes(name, ends, count)
}

// echoes stands in for the device and for the clients, each of which sends its next
// message when the last has come back. It takes a core, and the server has the others.
// The ends are of one device, and its series is the rate of echoes.
func echoes(name string, ends []*end, count int) (*series, error) {
	channel, err := unix.Open(fmt.Sprint("/proc/self/fd/", ends[0].recvs.channel), unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open the completion channel's pipe: %w", err)
	}
	for _, e := range ends {
		e.recvs.concurrent = true
	}
	var events []byte
	return &series{name: name, take: func() (float64, error) {
		start := time.Now()
		for _, e := range ends {
			e.deliver()
		}
		for sent, answered := len(ends), 0; answered < count; events = events[:0] {
			for i, e := range ends {
				if e.hasSends() {
					e.carry(nil)
					if answered++; sent < count {
						e.deliver()
						sent++
					}
				}
				if (i == 0 || e.shared == nil) && e.recvs.takeEvent() {
					events = binary.NativeEndian.AppendUint64(events, e.recvs.userHandle)
				}
			}
			if len(events) > 0 { // the model would take a write for a command
				if _, err := unix.Writev(channel, [][]byte{events}); err != nil {
					return 0, err
				}
			}
		}
		return float64(count) / time.Since(start).Seconds(), nil
	}}, nil
}
