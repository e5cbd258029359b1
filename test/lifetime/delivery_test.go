package lifetime

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
)

// batch is what one round sends: up to twice as many messages as the peer has
// receives, some inline and some not.
func batch(round int) [][]byte {
	random := rand.New(rand.NewPCG(uint64(round), 0))
	messages := make([][]byte, 1+random.IntN(3))
	if round%10 == 9 {
		messages = make([][]byte, 30)
	}
	for i := range messages {
		messages[i] = bytes.Repeat([]byte{byte(round + i)}, 1+random.IntN(600))
	}
	return messages
}

func sendAndClose(line cmtest.Line, messages [][]byte) error {
	for _, message := range messages {
		if _, err := line.Write(message); err != nil {
			return errors.Join(err, line.Close())
		}
	}
	return line.Close()
}

func receiveToEOF(line cmtest.Line, messages [][]byte) error {
	defer line.Close()
	var got bytes.Buffer
	_, err := io.CopyBuffer(struct{ io.Writer }{&got}, line, make([]byte, 1024))
	if want := bytes.Join(messages, nil); err == nil && !bytes.Equal(got.Bytes(), want) {
		err = fmt.Errorf("%d bytes came before EOF, and they are not the %d that were sent", got.Len(), len(want))
	}
	return err
}

func TestAllThatWasSentArrivesBeforeEOF(t *testing.T) {
	rounds := map[cmtest.Transport]int{cmtest.RC: cmtest.Rounds(20, 60, 1000), cmtest.Stream: cmtest.Rounds(10, 20, 1000)}
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		for transport, n := range rounds {
			t.Run(string(transport), func(t *testing.T) {
				h := newHost(t, m)
				side := cmtest.Side{Adapter: h}
				address, accept := h.Address, func(ctx context.Context) (cmtest.Line, error) {
					req, err := h.Listener.Next(ctx)
					if err != nil {
						return cmtest.Line{}, err
					}
					return side.Answer(ctx, req)
				}
				if transport == cmtest.Stream {
					l, err := h.ListenStream(cmtest.AnyPort(h.Link.Addr), nil)
					require.NoError(t, err)
					address, accept = l.Addr().String(), func(context.Context) (cmtest.Line, error) {
						conn, err := l.Accept()
						return cmtest.Line{ReadWriteCloser: conn}, err
					}
				}
				messages := 0
				for round := range n {
					// The sides take turns, and neither waits for the other's handshake to return.
					parts, sent := [2]func(cmtest.Line, [][]byte) error{sendAndClose, receiveToEOF}, batch(round)
					play := func(part int, line cmtest.Line, err error) (int, error) {
						if err != nil {
							return 0, err
						}
						return 0, parts[(round+round/10+part)%2](line, sent)
					}
					accepted := cmtest.Go(func() (int, error) {
						line, err := accept(t.Context())
						return play(0, line, err)
					})
					line, err := side.Call(t.Context(), transport, address, nil)
					if _, err = play(1, line, err); err == nil {
						_, err = accepted()
					}
					require.NoError(t, err, "round %d: %v", round, err)
					messages += len(sent)
				}
				t.Logf("%d rounds, %d messages, none lost", n, messages)
			})
		}
	})
}
