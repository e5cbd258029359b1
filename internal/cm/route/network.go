package route

import (
	"net/netip"
	"sync"
	"time"

	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/uverbs"
)

// reach is what the routing tables say of the way from a GID to a peer. More is better.
type reach uint8

const (
	unrouted reach = iota // IPv4 still tries such a peer on the link
	unknown               // there is no peer, or the tables cannot be asked
	byDefaultRoute
	byOwnRoute // one for the peer's network
)

// way is the way from a GID to a peer.
type way struct {
	reach reach
	bits  int // of the route's prefix
	ipMTU int // the smaller of the interface's and the route's, or zero
}

// network answers for the routing tables of this network namespace.
type network interface {
	// way leads through the entry's own interface. The peer may be the zero address.
	way(from uverbs.GIDEntry, peer netip.Addr) way
	// source returns the address that a socket would send to peer from, if any.
	source(peer netip.Addr) netip.Addr
}

// AnswerLifetime is how long the kernel's answers are reused. No event of the device
// tells of a new route or a VLAN's new MTU. Tests that count system calls lengthen it.
var AnswerLifetime = 100 * time.Millisecond

// kernel is the real network. It keeps its answers, so that a burst of handshakes asks once.
type kernel struct {
	mu      sync.Mutex
	since   time.Time
	ways    map[wayKey]way
	sources map[netip.Addr]netip.Addr
	origins map[netip.Addr]sys.Origin
}

type wayKey struct {
	ifindex    int
	from, peer netip.Addr
}

// remembered returns the answer for key from one of k's maps, and calls ask without the lock.
func remembered[K comparable, V any](k *kernel, answers *map[K]V, key K, ask func() V) V {
	k.mu.Lock()
	if time.Since(k.since) > AnswerLifetime {
		k.since, k.ways = time.Now(), map[wayKey]way{}
		k.sources, k.origins = map[netip.Addr]netip.Addr{}, map[netip.Addr]sys.Origin{}
	}
	current := *answers
	answer, found := current[key]
	k.mu.Unlock()
	if !found {
		answer = ask()
		k.mu.Lock()
		current[key] = answer
		k.mu.Unlock()
	}
	return answer
}

func (k *kernel) way(from uverbs.GIDEntry, peer netip.Addr) way {
	return remembered(k, &k.ways, wayKey{from.Ifindex, from.GID.Addr(), peer}, func() way {
		w := way{reach: unknown, ipMTU: sys.InterfaceMTU(from.Ifindex)}
		if !peer.IsValid() {
			return w
		}
		switch route, found, err := sys.FindRoute(originOf(from), peer); {
		case err != nil:
		case !found:
			w.reach = unrouted
		default:
			w.reach, w.bits = byDefaultRoute+reach(score(route.Bits > 0)), route.Bits
			if route.MTU != 0 {
				w.ipMTU = min(w.ipMTU, route.MTU)
			}
		}
		return w
	})
}

func originOf(e uverbs.GIDEntry) sys.Origin {
	return sys.Origin{Addr: e.GID.Addr(), Ifindex: e.Ifindex}
}

func (k *kernel) source(peer netip.Addr) netip.Addr {
	return remembered(k, &k.sources, peer, func() netip.Addr {
		source, _ := sys.RouteSource(netip.Addr{}, netip.AddrPortFrom(peer, 0)) // on failure, it is the zero address
		return source
	})
}

// roceHeaders is the most that RoCE v2 adds to a payload, as the kernel's iboe_get_mtu counts it.
const roceHeaders = 96

// mtu returns the largest MTU whose packets fit the way.
func (w way) mtu() uverbs.MTU {
	mtu := uverbs.MTU(4096)
	for w.ipMTU != 0 && mtu > 256 && int(mtu)+roceHeaders > w.ipMTU {
		mtu /= 2
	}
	return mtu
}
