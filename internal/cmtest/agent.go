package cmtest

import (
	"bytes"
	"context"
	"fmt"
	"testing"

	"github.com/purerdma/purerdma/test/rxe"
)

// Hold is the private data of a request that [Side.Serve] never answers.
const Hold = "hold"

// Serve accepts and echoes until l is closed. It calls held for each request
// that it leaves unanswered.
func (s Side) Serve(l Listener, held func()) {
	for {
		req, err := l.Next(context.Background())
		switch {
		case err != nil:
			return
		case bytes.HasPrefix(req.PrivateData(), []byte(Hold)):
			held()
		default:
			go func() {
				if line, err := s.Answer(context.Background(), req); err == nil {
					line.Echo()
				}
			}()
		}
	}
}

// Agent is an echoing peer in a process of its own, so that it can be killed
// and is free of the test's limits. It prints Hold when it holds a request.
type Agent struct {
	*rxe.Process
	messages, streams string
}

const agentRole = "cmtest-agent"

// StartAgent starts an agent on the shared link.
func (m Manager) StartAgent(t testing.TB) *Agent {
	t.Helper()
	p := rxe.Start(t, agentRole, m.Name)
	return &Agent{p, p.ReadLine(), p.ReadLine()}
}

// Address returns where the agent listens for a transport.
func (a *Agent) Address(transport Transport) string {
	if transport == Stream {
		return a.streams
	}
	return a.messages
}

// Call has the agent start a dial. It prints the error, or "<nil>".
func (a *Agent) Call(t testing.TB, transport Transport, address string) {
	t.Helper()
	_, err := fmt.Fprintln(a, transport, address)
	Check(t, err)
}

func init() { rxe.RegisterRole(agentRole, runAgent) }

func runAgent(link rxe.Link, args []string) error {
	a, err := Named(args[0]).Open(link.Name, Options{HandshakeTimeout: Patience})
	if err != nil {
		return err
	}
	defer a.Close()
	side := Side{Adapter: a}
	if side.Datagrams, err = a.NewUD(nil); err != nil {
		return err
	}
	messages, err := a.Listen(AnyPort(link.Addr))
	if err != nil {
		return err
	}
	streams, err := a.ListenStream(AnyPort(link.Addr), nil)
	if err != nil {
		return err
	}
	go side.Serve(messages, func() { fmt.Println(Hold) })
	go EchoDatagrams(side.Datagrams)
	go EchoStreams(streams)
	fmt.Printf("%v\n%v\n", messages.Addr(), streams.Addr())
	for {
		var transport Transport
		var address string
		if _, err := fmt.Scanln(&transport, &address); err != nil {
			return err
		}
		go func() {
			line, err := side.Call(context.Background(), transport, address, nil)
			if fmt.Println(err); err == nil {
				line.Echo()
			}
		}()
	}
}
