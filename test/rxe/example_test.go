package rxe_test

import (
	"fmt"
	"net"
	"net/netip"
	"testing"

	"github.com/purerdma/purerdma/test/rxe"
)

// The two functions would be a package's TestMain and one of its tests.
func Example() {
	_ = func(m *testing.M) { rxe.Main(m) }

	_ = func(t *testing.T) {
		link := rxe.Require(t)
		t.Logf("%s is on %s, at %v", link.Name, link.Netdev, link.Addr)
	}
}

// A test dials a server on a second guest, across a wire that loses packets.
func ExampleRequirePeer() {
	_ = func(m *testing.M) {
		rxe.RegisterRole("server", func(link rxe.Link, _ []string) error {
			listener, err := net.Listen("tcp", netip.AddrPortFrom(link.Addr, 0).String())
			if err != nil {
				return err
			}
			fmt.Println(listener.Addr())
			_, err = listener.Accept()
			return err
		})
		rxe.Main(m, rxe.TwoHosts())
	}

	_ = func(t *testing.T) {
		peer := rxe.RequirePeer(t)
		peer.SetLoss(0.02)
		server := peer.Start("server")
		conn, err := net.Dial("tcp", server.ReadLine())
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		if status := server.Wait(); status != 0 {
			t.Errorf("the server's status is %d", status)
		}
	}
}
