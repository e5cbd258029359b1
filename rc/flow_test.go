package rc_test

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

// pour writes total bytes in pieces of random sizes, and returns their checksum.
func pour(w io.Writer, seed, total, maxShift int) (uint32, error) {
	source, random, sum := noise(seed, 2<<maxShift), rand.New(rand.NewPCG(uint64(seed), 0)), crc32.NewIEEE()
	for total > 0 {
		size := min(total, 1+random.IntN(1<<random.IntN(maxShift+1)))
		piece := source[random.IntN(1<<maxShift):][:size]
		if _, err := io.MultiWriter(w, sum).Write(piece); err != nil {
			return 0, err
		}
		total -= size
	}
	return sum.Sum32(), nil
}

// transfer sends total bytes from one side to the other, which reads through a
// buffer of readSize.
func transfer(from, to *rc.Conn, seed, total, maxShift, readSize int) error {
	poured := cmtest.Go(func() (uint32, error) {
		sum, err := pour(from, seed, total, maxShift)
		return sum, errors.Join(err, from.CloseWrite())
	})
	sum := crc32.NewIEEE()
	n, readErr := io.CopyBuffer(sum, struct{ io.Reader }{to}, make([]byte, readSize))
	want, err := poured()
	if err = errors.Join(readErr, err); err == nil && (n != int64(total) || sum.Sum32() != want) {
		err = fmt.Errorf("read %d bytes with checksum %#x, want %d with %#x", n, sum.Sum32(), total, want)
	}
	return err
}

func TestStreamCarries64MiBInWritesOfRandomSizes(t *testing.T) {
	device.Logic(t)
	_, h := oneHost(t)
	a, b := streamPair(t, h, nil)
	require.NoError(t, transfer(a, b, 1, 64<<20, 19, 50_001))
}

func TestBothSidesCanWriteAtOnce(t *testing.T) {
	eachHost(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		odd := &rc.StreamConfig{ReadBuffer: 5003, WriteBuffer: 70_001}
		for _, c := range []struct {
			dialer, listener *rc.StreamConfig
			total, maxShift  int
		}{{nil, nil, 1 << 20, 17}, {tinyStream, odd, 200_000, 14}, {nil, tinyStream, 5000, 4}} {
			l := listenStream(t, h, c.listener)
			a, err := h.DialStream(ctx, l.Addr().String(), c.dialer)
			require.NoError(t, err)
			b, err := l.Accept()
			require.NoError(t, err)
			ends := []*rc.Conn{a.(*rc.Conn), b.(*rc.Conn)}
			require.NoError(t, together(2, func(i int) error {
				return transfer(ends[i], ends[1-i], i, c.total/4*cmtest.Rounds(1, 4, 200), c.maxShift, 777<<(6*i))
			}))
		}
	})
}

func TestAWriterCanFillTheLargestRingWhileThePeerMakesNoCall(t *testing.T) {
	const size = 4 << 20
	_, h := oneHost(t)
	a, b := streamPair(t, h, &rc.StreamConfig{ReadBuffer: size, WriteBuffer: 256 << 10, MTU: 1024})
	data, got := noise(1, size), make([]byte, size)
	require.NoError(t, errOf(a.Write(data)))
	require.NoError(t, errOf(io.ReadFull(b, got)))
	wantBytes(t, got, data)
}

func TestASlowReaderHoldsTheWriterBackWithoutARefusedPacket(t *testing.T) {
	device.OneKernel(t, "it is slow")
	device.OnlyRXE(t, "it reads the device's counter")
	link := rxe.RequireGuest(t) // the counter is the whole device's
	refused := func() []byte {
		count, err := os.ReadFile(filepath.Join("/sys/class/infiniband", link.Name, "ports/1/hw_counters/send_rnr_err"))
		require.NoError(t, err)
		return count
	}
	eachHost(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		// Large writes run out of room in the ring, and small ones out of frames.
		for _, c := range []struct{ size, fit int }{{8 << 10, 12}, {1, 124}} {
			a, b := streamPair(t, h, nil)
			before, pinned := refused(), h.Stats().Objects.PinnedBytes
			data := noise(c.size, c.size*c.fit*3)
			for i := range c.fit {
				require.NoError(t, errOf(a.Write(data[i*c.size:][:c.size])))
			}
			require.NoError(t, a.Endpoint().Flush(ctx))
			rest := data[c.fit*c.size:]
			sent, _, err := a.Look(rest)
			require.NoError(t, err)
			require.Zero(t, sent, "after %d writes of %d bytes", c.fit, c.size)
			written := start(func() (err error) {
				for ; len(rest) > 0 && err == nil; rest = rest[c.size:] {
					_, err = a.Write(rest[:c.size])
				}
				return err
			})
			<-briefly(t).Done()
			wantRead(t, b, data)
			require.NoError(t, written())
			assert.Equal(t, before, refused(), "receiver-not-ready")
			assert.Equal(t, pinned, h.Stats().Objects.PinnedBytes)
		}
	})
}

// puppet is one side of a stream, moved a step at a time so that a schedule
// repeats and a deadlock is a fact and not a timeout.
type puppet struct {
	t             *testing.T
	conn          *rc.Conn
	unsent, comes []byte
}

// step writes and reads at most so many bytes, and returns whether anything happened.
func (p *puppet) step(write, read int) bool {
	e := p.conn.Endpoint()
	posted, taken := e.PostedOps(), e.PostedReceives()
	sent, readable, err := p.conn.Look(p.unsent[:min(write, len(p.unsent))])
	require.NoError(p.t, err)
	p.unsent, read = p.unsent[sent:], min(read, readable)
	wantRead(p.t, p.conn, p.comes[:read])
	p.comes = p.comes[read:]
	if e.PostedOps() != posted {
		require.NoError(p.t, e.Flush(p.t.Context()))
		return true
	}
	return read > 0 || e.PostedReceives() != taken
}

func TestNoScheduleDeadlocksTheCredits(t *testing.T) {
	device.Logic(t)
	_, h := oneHost(t)
	for seed := range cmtest.Scale(4, 300) {
		random := rand.New(rand.NewPCG(uint64(seed), 1))
		a, b := streamPair(t, h, tinyStream)
		there, back := noise(seed, 60_000), noise(seed+1, 60_000)
		sides := []*puppet{{t, a, there, back}, {t, b, back, there}}

		// Long runs of one side, which is how credits run dry.
		for range 10 {
			side := sides[random.IntN(2)]
			write, read := []int{0, 1, 1, 1, 30, 3000}[random.IntN(6)], []int{0, 0, 1, 1500}[random.IntN(4)]
			for steps := 1 + random.IntN(200); steps > 0 && side.step(write, read); steps-- {
			}
		}
		// Whatever that left, two sides that read must finish and then fall silent.
		for rounds := 0; ; rounds++ {
			if moved := sides[0].step(1<<20, 1<<20); !sides[1].step(1<<20, 1<<20) && !moved {
				break
			}
			require.Less(t, rounds, 10_000, "seed %d: the sides trade credits for ever", seed)
		}
		require.Zero(t, len(sides[0].comes)+len(sides[1].comes), "seed %d: bytes left by a deadlock", seed)
		require.NoError(t, errors.Join(a.Close(), b.Close()))
	}
}
