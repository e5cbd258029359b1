package ud_test

import (
	"testing"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

func TestExamplesRun(t *testing.T) {
	device.Logic(t)
	for want, example := range map[string]func(){"pong": Example, "note to self": ExamplePacketConn} {
		t.Run(want, func(t *testing.T) { cmtest.RunExample(t, example, want+"\n") })
	}
}
