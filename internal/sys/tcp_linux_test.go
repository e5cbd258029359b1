package sys

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"
)

// The kernel reports a scope only for link-local addresses, and lo has none.
func TestZonesConvertBothWays(t *testing.T) {
	for _, zone := range []string{"%lo", "%1"} {
		sa, err := socketAddress(netip.MustParseAddrPort("[fe80::1" + zone + "]:7"))
		require.NoError(t, err)
		require.Equal(t, "[fe80::1%lo]:7", addrPortOf(sa).String())
	}
}
