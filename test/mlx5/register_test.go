package mlx5_test

import (
	"encoding/binary"
	"fmt"
	"os"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/internal/connectx"
	"github.com/purerdma/purerdma/uverbs"
)

// store posts one small request on a new QP, and describes the store to its register.
func (l *loopback) store() string {
	l.t.Helper()
	cq := l.newCQ(1)
	qp := l.newQP(uverbs.RC, cq, nil, uverbs.QPCaps{})
	stores := traced(l.t, connectx.EventRegister, func() { require.NoError(l.t, qp.PostSend(l.write(0, []byte("x")))) })
	succeeded(l.t, cq)
	require.Len(l.t, stores, 1)
	return fmt.Sprintf("%d bytes, %s", len(stores[0].Data), stores[0].Name)
}

const blueFlameStore, plainStore = "64 bytes, wc", "8 bytes, nc"

func TestBlueFlameCanBeTurnedOff(t *testing.T) {
	if !underModel(t, model.Config{}) {
		return
	}
	for setting, want := range map[string]string{"": blueFlameStore, "On": blueFlameStore, "0": plainStore, "FALSE": plainStore} {
		t.Run("set to "+setting, func(t *testing.T) {
			t.Setenv("PURERDMA_BLUEFLAME", setting)
			assert.Equal(t, want, newLoopback(t).store())
		})
	}
	t.Setenv("PURERDMA_BLUEFLAME", "maybe")
	_, err := uverbs.Open(deviceName, nil)
	assert.ErrorIs(t, err, os.ErrInvalid)
	assert.ErrorContains(t, err, `PURERDMA_BLUEFLAME is "maybe"`)
}

func TestAQPDoesWithoutBlueFlameWhenUARsRunOut(t *testing.T) {
	if !underModel(t, model.Config{}) {
		return
	}
	l := newLoopback(t)
	for _, name := range []model.CommandName{"ALLOC_UAR", "MMAP"} {
		require.NoError(t, model.FailCommand(name, 1, syscall.ENOMEM))
		assert.Equal(t, plainStore, l.store())
	}
	assert.Equal(t, blueFlameStore, l.store())
}

// There are more QPs than registers, each on a lane of its own, so under the race
// detector this also checks the lock of a shared register.
func TestLanesShareRegisters(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]model.Config{"dynamic UARs": {}, "static UARs": {StaticUARs: true}} {
		t.Run(name, func(t *testing.T) {
			if !underModel(t, config) {
				return
			}
			const lanes, writes = 40, 25
			l := newLoopback(t)
			start := make(chan struct{})
			var writers sync.WaitGroup
			for lane := range lanes {
				cq := l.newCQ(writes)
				qp := l.newQP(uverbs.RC, cq, nil, uverbs.QPCaps{SendDepth: writes})
				writers.Go(func() {
					<-start
					for i := lane * writes; i < (lane+1)*writes; i++ {
						assert.NoError(t, qp.PostSend(l.write(2*i, binary.BigEndian.AppendUint16(nil, uint16(i)))))
					}
					for range writes {
						succeeded(t, cq)
					}
				})
			}
			close(start)
			writers.Wait()
			for i := range lanes * writes {
				require.EqualValues(t, i, binary.BigEndian.Uint16(l.mr.Bytes()[2*i:]))
			}
			counts, err := model.Count()
			require.NoError(t, err)
			assert.LessOrEqual(t, counts.Total.Objects["uar"], 9, "one for plain doorbells, and eight of two registers")
		})
	}
}
