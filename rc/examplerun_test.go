package rc_test

import (
	"testing"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

func TestExamplesRun(t *testing.T) {
	device.OneKernel(t, "it is slow")
	for want, example := range map[string]func(){
		"hello, then EOF": Example, "quick": ExampleEndpoint_Read, "7: ping-pong": ExampleEndpoint_Post, "echo": ExampleConn,
		"peer closed the connection": ExampleEndpoint_Done, "in time": ExampleTicket_Done, "head, body": ExampleJoin,
		"ping, peer closed the connection": ExampleGroup,
	} {
		t.Run(want, func(t *testing.T) { cmtest.RunExample(t, example, want+"\n") })
	}
}
