package rc

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/uverbs"
)

func TestAFailedCompletionVouchesOnlyForWhatCameBeforeIt(t *testing.T) {
	var e Endpoint
	e.q.Sends.Init(8, 0, queue.Memory{})
	e.q.Receives.Init(1, 0, queue.Memory{})
	for length := range uint32(5) {
		e.enter(new(provider.Send), provider.SGE{Length: length + 1})
	}
	for _, c := range []provider.Completion{
		{ID: queue.ReceiveID, Status: provider.StatusFlushed},
		{ID: 3, Status: provider.Status(uverbs.StatusRemoteAccess)},
		{ID: 5, Status: provider.StatusFlushed},
	} {
		e.recordFailure(&c)
	}
	assert.EqualValues(t, 2, e.q.Sends.Completed)
	assert.Equal(t, uverbs.StatusRemoteAccess, e.failed.status)
	assert.EqualValues(t, 3, e.failed.length)
}

func TestAckTimeoutRoundsUp(t *testing.T) {
	for d, want := range map[time.Duration]uint8{
		time.Microsecond: 1, 8192: 1, 8193: 2, 268 * time.Millisecond: 16, 269 * time.Millisecond: 17, time.Hour: 30,
	} {
		assert.Equal(t, want, timeoutCode(d), d)
	}
}

func TestTheRNRTimerStaysBelowTheAckTimeout(t *testing.T) {
	const ms = time.Millisecond
	// 22 is 20.48 ms, 26 is 81.92 ms, 27 is 122.88 ms and 28 is 163.84 ms.
	for timeout, want := range map[time.Duration]uint8{time.Microsecond: 12, 30 * ms: 22, 163 * ms: 26, 164 * ms: 27, 268 * ms: 28, time.Second: 32} {
		assert.Equal(t, want, boundRNR(longestRNRTimer, timeout), timeout)
	}
	assert.EqualValues(t, longRNRTimer, boundRNR(longRNRTimer, time.Second))
}
