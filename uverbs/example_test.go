package uverbs_test

import (
	"context"
	"fmt"
	"log"

	"github.com/purerdma/purerdma/uverbs"
)

// A UD queue pair sends a datagram to itself.
func Example() {
	if err := loopDatagram(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func loopDatagram(ctx context.Context) error {
	dev, err := uverbs.Open("", nil)
	if err != nil {
		return err
	}
	defer dev.Close() // and with it everything below

	pd, err := dev.NewPD()
	if err != nil {
		return err
	}
	cq, err := dev.NewCQ(15)
	if err != nil {
		return err
	}
	qp, err := pd.NewQP(&uverbs.QPConfig{Type: uverbs.UD, SendCQ: cq, RecvCQ: cq, Caps: uverbs.QPCaps{Inline: 64}})
	if err != nil {
		return err
	}
	attr := uverbs.QPAttr{Port: 1, QKey: 42}
	for _, step := range []struct {
		state uverbs.QPState
		mask  uverbs.QPMask
	}{
		{uverbs.StateInit, uverbs.AttrPort | uverbs.AttrPKeyIndex | uverbs.AttrQKey},
		{uverbs.StateRTR, 0},
		{uverbs.StateRTS, uverbs.AttrSendPSN},
	} {
		attr.State = step.state
		if err := qp.Modify(attr, uverbs.AttrState|step.mask); err != nil {
			return err
		}
	}

	own, err := dev.GID(1, 0)
	if err != nil {
		return err
	}
	ah, err := pd.NewAH(uverbs.Path{GID: own.GID, GIDIndex: own.Index})
	if err != nil {
		return err
	}
	buf := make([]byte, uverbs.GRHSize+64)
	mr, err := pd.Register(buf, uverbs.AccessLocalWrite)
	if err != nil {
		return err
	}
	sge, err := mr.SGE(0, len(buf))
	if err != nil {
		return err
	}

	if err := qp.PostRecv(uverbs.RecvRequest{SGEs: []uverbs.SGE{sge}}); err != nil {
		return err
	}
	if err := qp.PostSend(uverbs.SendRequest{Inline: []byte("hello"), AH: ah, QPN: qp.Number(), QKey: 42}); err != nil {
		return err
	}
	var done [1]uverbs.Completion
	if _, err := cq.Wait(ctx, uverbs.WaitAuto, done[:]); err != nil {
		return err
	}
	if done[0].Status != uverbs.StatusSuccess {
		return done[0].Status
	}
	fmt.Printf("%s\n", buf[uverbs.GRHSize:done[0].Length])
	return nil
}

func ExampleDevices() {
	devices, err := uverbs.Devices()
	if err != nil {
		log.Fatal(err)
	}
	for _, d := range devices {
		if d.Err != nil {
			fmt.Println(d.Name, "is not usable:", d.Err)
		} else {
			fmt.Println(d.Name, d.Driver, d.Node)
		}
	}
}

func ExampleDevice_NextEvent() {
	dev, err := uverbs.Open("", nil)
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	for {
		event, err := dev.NextEvent(context.Background())
		if err != nil {
			return // the device was closed
		}
		if event.Type == uverbs.EventPortError {
			fmt.Println("port", event.Port, "has lost its link")
		}
	}
}
