package rdmanet

import (
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/purerdma/purerdma/test/fixture/device"
)

var somePeer = peerKey{"tcp", "db1:7000"}

func attemptNow() *attempt { return &attempt{to: somePeer, began: time.Now()} }

func inBubble(t *testing.T, test func(*testing.T, *peerTable)) {
	device.Pure(t)
	synctest.Test(t, func(t *testing.T) { test(t, new(peerTable)) })
}

// heldFor sleeps until RDMA is tried again.
func heldFor(table *peerTable) (d time.Duration) {
	for _, held := table.recall(somePeer); held; _, held = table.recall(somePeer) {
		time.Sleep(time.Second)
		d += time.Second
	}
	return d
}

func TestVerdictsThatCostAWaitLastLongerEachTime(t *testing.T) {
	inBubble(t, func(t *testing.T, table *peerTable) {
		for i, seconds := range []time.Duration{5, 10, 20, 40, 60, 60} {
			a, other := attemptNow(), attemptNow()
			assert.Equal(t, i == 0, table.remember(a, noAnswer), "whether it is news")
			assert.False(t, table.remember(other, noAnswer))
			assert.Equal(t, seconds*time.Second, heldFor(table))
		}
		table.connected(attemptNow())
		assert.True(t, table.remember(attemptNow(), unreachable))
		assert.Equal(t, firstVerdict, heldFor(table))
		for range 2 {
			table.remember(attemptNow(), refused)
			assert.Equal(t, time.Second, heldFor(table))
		}
	})
}

func TestPeerThatWasStartingGetsNoVerdict(t *testing.T) {
	inBubble(t, func(t *testing.T, table *peerTable) {
		table.remember(attemptNow(), notOffered)
		table.unreachable(somePeer)
		assert.Zero(t, heldFor(table))
		first, second := attemptNow(), attemptNow()
		time.Sleep(time.Millisecond)
		table.remember(first, noAnswer)
		table.remember(second, noAnswer)
		assert.Zero(t, heldFor(table))
		table.remember(attemptNow(), noAnswer)
		assert.Equal(t, firstVerdict, heldFor(table))
	})
}

func TestOnlyASuccessOfTheSameBurstGivesMoreTime(t *testing.T) {
	inBubble(t, func(t *testing.T, table *peerTable) {
		expired := make(chan time.Duration)
		waiting := attemptNow()
		waiting.patience = 400 * time.Millisecond
		waiting.timer = time.AfterFunc(waiting.patience, func() { expired <- time.Since(waiting.began) })
		leave := table.join(waiting)
		sameBurst, otherPeer := attemptNow(), &attempt{to: peerKey{"tcp", "db2:7000"}, began: time.Now()}
		time.Sleep(300 * time.Millisecond)
		table.connected(sameBurst)
		time.Sleep(300 * time.Millisecond)
		table.connected(otherPeer)
		table.connected(attemptNow())
		assert.Equal(t, 700*time.Millisecond, <-expired)
		leave()
		assert.Empty(t, table.running)
	})
}

func TestVerdictsAreBounded(t *testing.T) {
	inBubble(t, func(t *testing.T, table *peerTable) {
		for i := range 2 * maxVerdicts {
			table.unreachable(peerKey{"tcp", strconv.Itoa(i)})
		}
		assert.Len(t, table.verdicts, maxVerdicts)
	})
}
