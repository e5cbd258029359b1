package rdmanet

import (
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
)

// BenchmarkDial reports the median time of one dial to a new listener in another
// process, or in this one if it is plain, with nothing remembered.
func BenchmarkDial(b *testing.B) {
	local := cmtest.AnyPort(device.RequireIsolated(b).Addr)
	ours := func(b *testing.B) string { return device.Start(b, "serve", local).ReadLine() }
	plain := func(b *testing.B) string { return echo(b, listenWith(b, net.Listen, local)) }
	for _, c := range []struct {
		name   string
		server func(*testing.B) string
		dial   dialFunc
	}{
		{"TCP", plain, net.Dial},
		{"plain server", plain, Dial},
		{"silent UDP port", func(b *testing.B) string {
			l := listenWith(b, net.Listen, local)
			silentUDP(b, l)
			return echo(b, l)
		}, Dial},
		{"blocked RoCE", func(b *testing.B) string {
			device.OnlyModel(b, "it cuts the model's fabric")
			require.NoError(b, model.Cut(true))
			b.Cleanup(func() { require.NoError(b, model.Reset()) })
			return ours(b)
		}, Dial},
		{"RDMA with closed devices", ours, strict.Dial},
		{"RDMA with open devices", func(b *testing.B) string {
			address := ours(b)
			dialWith(b, strict.Dial, address)
			return address
		}, strict.Dial},
	} {
		b.Run(c.name, func(b *testing.B) {
			var times []time.Duration
			for b.Loop() {
				forget()
				address := c.server(b)
				start := time.Now()
				conn, err := c.dial("tcp", address)
				times = append(times, time.Since(start))
				require.NoError(b, err)
				require.NoError(b, conn.Close())
			}
			slices.Sort(times)
			b.ReportMetric(float64(times[len(times)/2]), "ns/op")
		})
	}
}
