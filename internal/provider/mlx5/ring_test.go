//go:build linux && (amd64 || arm64)

package mlx5

import (
	"math/bits"
	"math/rand/v2"
	"sync"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
)

// These tests write the CQEs that the model does not write. They need no device.

// A bench is a CQ with two QPs: number 1 has receives of its own, and number 2 an SRQ.
type bench struct {
	cq       *cq
	srq      *srq
	qps      [2]*qp
	produced uint32
}

func newBench(t *testing.T, largestSRQ uint64) *bench {
	c := &context{recordSize: linePair, limits: limits{sendWQE: 1024, recvWQE: 512, sendBlocks: 64, recvs: 64, srqs: largestSRQ}}
	t.Cleanup(c.Release)
	b := new(bench)
	var err error
	b.cq, err = c.layOutCQ(15)
	require.NoError(t, err)
	b.srq, err = c.layOutSRQ(abi.SRQInit{MaxWR: 3, MaxSGE: 1}, new(sync.Mutex))
	require.NoError(t, err)
	page, err := c.memory.getRing(uarSize)
	require.NoError(t, err)
	for i := range b.qps {
		init := provider.QPInit{Sends: b.cq, Recvs: b.cq, Shared: b.srq}
		init.HasSRQ, init.Cap = i == 1, abi.QPCap{SendWR: 4, RecvWR: 4, SendSGE: 1, RecvSGE: 1}
		shape, err := c.limits.shapeOf(init.QPInit)
		require.NoError(t, err)
		q, err := c.layOutQP(init, shape)
		require.NoError(t, err)
		q.number, q.send.register = uint32(i+1), &register{address: uintptr(page.address())}
		q.Attach()
		b.qps[i] = q
	}
	return b
}

func (b *bench) write(e cqe, kind, qpn uint32, counter uint16) {
	e.QPN, e.Last = be32(qpn), kind<<kindShift|uint32(bits.ReverseBytes16(counter))
	b.cq.ring.put(b.produced, &e)
	b.produced++
}

func (b *bench) poll() []provider.Completion {
	found := make([]provider.Completion, 16)
	return found[:b.cq.Poll(found)]
}

func TestRandomCQEsCauseNoFaultAndCompleteNoRequestTwice(t *testing.T) {
	b, random := newBench(t, 64), rand.New(rand.NewPCG(1, 2))
	// A send's slot is trusted as far as its sequence number is outstanding, which
	// the zero of an unused slot would be at first.
	for _, q := range b.qps {
		q.send.head, q.send.tail = 1, 1
	}
	outstanding, completed := map[uint64]bool{}, 0
	for id := range uint64(50_000) {
		var err error
		switch random.IntN(3) {
		case 0:
			err = b.qps[random.IntN(2)].PostSend([]provider.Send{{ID: id, Flags: provider.SendSignaled}})
		case 1:
			err = b.qps[0].PostRecv([]provider.Recv{{ID: id}})
		case 2:
			err = b.srq.PostRecv([]provider.Recv{{ID: id}})
		}
		outstanding[id] = err == nil

		var e cqe
		for i := range cqeSize / 8 {
			(*[cqeSize / 8]uint64)(unsafe.Pointer(&e))[i] = random.Uint64()
		}
		if random.IntN(4) == 0 {
			e.Syndrome, e.VendorSyndrome = syndromeAborted, vendorPageFault
		}
		b.write(e, random.Uint32N(kindInvalid), random.Uint32N(4), uint16(random.Uint32()>>(16+random.IntN(16))))
		for _, c := range b.poll() {
			require.True(t, outstanding[c.ID], "request %d is not outstanding", c.ID)
			outstanding[c.ID] = false
			completed++
		}
	}
	assert.Greater(t, completed, 1000)
}

func TestTheConsumerIndexWraps(t *testing.T) {
	for _, start := range []uint32{1<<24 - 20, 1<<32 - 20} {
		b := newBench(t, 64)
		b.cq.consumer, b.produced = start, start
		for id := range uint64(40) {
			require.NoError(t, b.qps[0].PostRecv([]provider.Recv{{ID: id}}))
			require.Empty(t, b.poll())
			b.write(cqe{}, kindRecv, 1, uint16(id))
			require.Equal(t, []provider.Completion{{ID: id, QPN: 1, Op: provider.CompletedRecv}}, b.poll())
			require.Equal(t, b.produced%(1<<24), be32(b.cq.record[0]))
		}
	}
}

func TestAPageFaultPostsAnSRQsReceiveAgain(t *testing.T) {
	for name, largest := range map[string]uint64{"with entries that rest": 8, "without": 4} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t, largest)
			s := b.srq
			// fetch takes the next entry as the device does, and returns its buffer's address.
			var next, fetched uint16
			fetch := func() (index uint16, address uint64) {
				require.NotEqual(t, uint32(fetched), be32(*s.record), "the SRQ is empty")
				index = next
				next = bits.ReverseBytes16(*(*uint16)(unsafe.Add(s.ring, uintptr(index)*s.stride+linkOffset)))
				fetched++
				return index, be64(*(*uint64)(unsafe.Add(s.buffers(index), 8)))
			}
			post := func(id uint64) error {
				return s.PostRecv([]provider.Recv{{ID: id, SGEs: []provider.SGE{{Addr: id, Length: 1}}}})
			}
			for id := range uint64(3) {
				require.NoError(t, post(id))
			}
			for id := uint64(3); id < 30; id++ {
				faulted, before := fetch()
				b.write(cqe{Syndrome: syndromeAborted, VendorSyndrome: vendorPageFault}, kindRecvError, 2, faulted)
				require.Empty(t, b.poll())
				require.Equal(t, provider.ErrFull, post(id), "the receive is still posted")

				index, address := fetch()
				b.write(cqe{}, kindRecv, 2, index)
				require.Equal(t, []provider.Completion{{ID: address, QPN: 2, Op: provider.CompletedRecv}}, b.poll())
				require.NoError(t, post(id))
				if largest == 8 {
					assert.Equal(t, before, be64(*(*uint64)(unsafe.Add(s.buffers(faulted), 8))), "the entry of the fault")
				}
			}
		})
	}
}

func TestRegistersOfALargePageAreAllUsed(t *testing.T) {
	for pageSize, want := range map[int][2]int{4 << 10: {16, 4}, 16 << 10: {16, 4}, 64 << 10: {32, 20}} {
		total, private := registerCounts(pageSize)
		assert.Equal(t, want, [2]int{total, private}, pageSize)
	}
}
