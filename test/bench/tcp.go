package main

import (
	"context"
	"io"
	"net"
	"time"
)

const largeWrite = 64 << 10

// serveTCP echoes the round trips, takes the large writes, and says when it has
// them all.
func (a *actor) serveTCP(context.Context) (figures, error) {
	l, err := net.Listen("tcp", a.address)
	if err != nil {
		return nil, err
	}
	return nil, untilDismissed(l.Addr(), func() error {
		conn, err := l.Accept()
		if err != nil {
			return err
		}
		defer conn.Close()
		buf := make([]byte, largeWrite)
		for i := 0; i < a.n && err == nil; i++ {
			if _, err = io.ReadFull(conn, buf[:messageSize]); err == nil {
				_, err = conn.Write(buf[:messageSize])
			}
		}
		for i := 0; i < a.messages && err == nil; i++ {
			_, err = io.ReadFull(conn, buf)
		}
		if err == nil {
			_, err = conn.Write(buf[:1])
		}
		return err
	})
}

func (a *actor) useTCP(context.Context) (figures, error) {
	conn, err := net.Dial("tcp", a.address)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	buf := make([]byte, largeWrite)
	start := time.Now()
	for i := 0; i < a.n && err == nil; i++ {
		if _, err = conn.Write(buf[:messageSize]); err == nil {
			_, err = io.ReadFull(conn, buf[:messageSize])
		}
	}
	rtt := microseconds(time.Since(start)) / float64(a.n)
	start = time.Now()
	for i := 0; i < a.messages && err == nil; i++ {
		_, err = conn.Write(buf)
	}
	if err == nil {
		_, err = io.ReadFull(conn, buf[:1])
	}
	return figures{keyRTT: rtt, keyBandwidth: float64(a.messages*largeWrite) / microseconds(time.Since(start))}, err
}
