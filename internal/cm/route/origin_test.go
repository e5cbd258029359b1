package route

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/purerdma/purerdma/internal/sys"
)

func TestAHandshakeLeavesByTheRailOnlyIfThatHasTheBetterRoute(t *testing.T) {
	const management, rail = "0.0.0.0/0,if9,from192.168.0.1 ", "10.9.0.0/24,if2"
	for _, c := range []struct {
		name, routes string
		mainBits     int // or -1 for no route
		ruled, want  bool
	}{
		{"the rail's network over a default route", management + rail, 0, false, true},
		{"any route over none", "0.0.0.0/0,if2", -1, false, true},
		{"a rule over an equal route", management + rail, 24, true, true},
		{"two interfaces on one network", management + rail, 24, false, false},
		{"two default routes", management + "0.0.0.0/0,if2", 0, true, false},
		{"the management network within the rail's", management + "10.0.0.0/8,if2", 24, true, false},
		{"a rail with no route", management, -1, false, false},
		{"a socket that takes the rail by itself", rail + ",from10.0.0.1", -1, false, false},
	} {
		got := origin(parseTable(hardware), addr("10.9.0.9"), routes(c.routes), func(from sys.Origin, _ netip.Addr) (sys.Route, bool, error) {
			if from.Addr.IsValid() && c.ruled {
				return sys.Route{Ifindex: 2}, true, nil
			}
			return sys.Route{Bits: c.mainBits, Ifindex: 9}, c.mainBits >= 0, nil
		})
		assert.Equal(t, map[bool]sys.Origin{true: {Addr: addr("10.0.0.1"), Ifindex: 2}}[c.want], got, c.name)
	}
}
