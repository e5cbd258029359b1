package main

import (
	"fmt"
	"slices"
	"time"
)

// scale is how much work a run does. The counts of round trips and messages grow
// until a run lasts about -run-for.
type scale struct {
	roundTrips, smallMessages, largeMessages int
	connections, serialConnections           int
	open                                     [3]int // connections or UD peers, for the growth of costs
	samples                                  int    // handshakes timed at each of those
	busy                                     int
	busyFor                                  time.Duration
}

var (
	fullScale = scale{2000, 16384, 256, 1000, 2000, [3]int{100, 1000, 10000}, 51, 100, 500 * time.Millisecond}
	tinyScale = scale{5, 128, 32, 4, 3, [3]int{2, 4, 8}, 3, 3, 20 * time.Millisecond}
)

// The keys of figures.
const (
	keyRTT       = "rtt"
	keyMessages  = "messages"
	keyBandwidth = "bandwidth"
	keyRate      = "connections"
	// keyRateInFull counts the time that dtestcm's client takes to make its endpoints.
	keyRateInFull = "in full"
)

// figure is one of the numbers that a trial yields.
type figure struct {
	trial *trial
	key   string
}

// row compares one figure with another, or states one alone.
type row struct {
	name, work, unit string
	ours, peer       figure
	peerName         string // if not the trial's
	// A short run leaves an extra row out.
	extra bool
}

const unitTime = "us" // every other unit of a comparison is a rate

func versus(name, work, key string, ours, peer *trial) row {
	units := map[string]string{keyRTT: unitTime, keyMessages: "k/s", keyBandwidth: "MB/s", keyRate: "/s"}
	return row{name: name, work: work, unit: units[key], ours: figure{ours, key}, peer: figure{peer, key}}
}

func extras(rows ...row) []row {
	for i := range rows {
		rows[i].extra = true
	}
	return rows
}

func allRows(s scale) []row {
	return slices.Concat(connectionRows(s), dataRows(s), extras(growthRows(s)...))
}

// connectionRows holds a plain Dial against dtestcm with the making of its endpoints,
// and a prepared one against dtestcm as it times itself.
func connectionRows(s scale) []row {
	const burst = 100
	dials := func(cm, setup string, n, depth int) *trial {
		flags := fmt.Sprintf("-cm %s -setup %s -n %d -depth %d", cm, setup, n, depth)
		t := role("dial "+flags, "server", "dial", flags)
		t.slow, t.rare = depth == 1, depth == 1
		return t
	}
	plain := func(name, work string, ours, peer *trial) row {
		r := versus(name, work, keyRate, ours, peer)
		r.peer.key, r.peerName = keyRateInFull, peer.name+", with EP create"
		return r
	}
	n, serial := s.connections, s.serialConnections
	many, single := fmt.Sprintf("%d, %d at a time", n, burst), fmt.Sprintf("%d, one by one", serial)
	scm, cma, ucm, scmSerial := dtestcm("scm", n, burst), dtestcm("cma", n, burst), dtestcm("ucm", n, burst), dtestcm("scm", serial, 1)
	scmSerial.slow, scmSerial.rare = true, true
	ucmPrepared := dials("ucm", setupPrepared, n, burst)
	return append([]row{
		plain("dial", "scm Dial, default config: "+many, dials("scm", setupDefault, n, burst), scm),
		plain("dial-small", "scm Dial, small config: "+many, dials("scm", setupSmall, n, burst), scm),
		plain("dial-serial", "scm Dial, default config: "+single, dials("scm", setupDefault, serial, 1), scmSerial),
		plain("dial-serial-small", "scm Dial, small config: "+single, dials("scm", setupSmall, serial, 1), scmSerial),
		versus("prepared", "scm DialPrepared: "+many, keyRate, dials("scm", setupPrepared, n, burst), scm),
		versus("ucm-prepared", "ucm DialPrepared: "+many, keyRate, ucmPrepared, ucm),
		versus("ucm-prepared-scm", "ucm DialPrepared: "+many, keyRate, ucmPrepared, scm),
	}, extras(
		versus("prepared-serial", "scm DialPrepared: "+single, keyRate, dials("scm", setupPrepared, serial, 1), scmSerial),
		plain("ucm-dial", "ucm Dial, small config: "+many, dials("ucm", setupSmall, n, burst), ucm),
		plain("cma-dial", "cma Dial, small config: "+many, dials("cma", setupSmall, n, burst), cma),
		versus("cma-prepared", "cma DialPrepared: "+many, keyRate, dials("cma", setupPrepared, n, burst), cma),
	)...)
}

func dataRows(s scale) []row {
	const small, large = 64, 64 << 10
	latency := func(flags string) *trial { return pingpong("-n $COUNT " + flags).roundTrips(s.roundTrips) }
	ibv := func(tool string) *trial { return ibvPingpong(tool).roundTrips(s.roundTrips) }
	rate := func(op string) *trial {
		return pingpong(fmt.Sprintf("--bw --op %s -n $COUNT --depth 128 --wait poll", op)).messages(s.smallMessages, small)
	}
	bandwidth := func(op string) *trial {
		return pingpong(fmt.Sprintf("--bw --op %s -s %d -n $COUNT --depth 32 --wait poll", op, large)).messages(s.largeMessages, large)
	}
	cRate := func(tool string) *trial { return perftest(tool, small, 128).messages(s.smallMessages, small) }
	cBandwidth := func(tool string) *trial { return perftest(tool, large, 32).messages(s.largeMessages, large) }
	auto, streamRTT := latency("--wait auto"), latency("--stream")
	streamBW := pingpong(fmt.Sprintf("--stream --bw -s %d -n $COUNT", large)).messages(s.largeMessages, large)
	tcp := role("kernel TCP", "tcp-server", "tcp-client", fmt.Sprintf("-n %d -messages %d", s.roundTrips, s.largeMessages))
	single := latency("--wait auto")
	single.name, single.env = single.name+" at GOMAXPROCS=1", []string{"GOMAXPROCS=1"}
	busy := role("busy connections", "server", "busy", fmt.Sprintf("-n %d -for %v", s.busy, s.busyFor))
	return append([]row{
		versus("rc-poll", "RC 64 B round trip, `--wait poll`", keyRTT, latency("--wait poll"), ibv("ibv_rc_pingpong")),
		versus("rc-auto", "RC 64 B round trip, default wait", keyRTT, auto, ibv("ibv_rc_pingpong -e")),
		versus("ud-poll", "UD 64 B round trip, `--wait poll`", keyRTT, latency("--ud --wait poll"), ibv("ibv_ud_pingpong")),
		versus("stream-rtt", "net.Conn, 64 B round trip", keyRTT, streamRTT, rstream(small, "-C 1 -I $COUNT").roundTrips(s.roundTrips)),
		versus("send-rate", "64 B sends, 64 to a doorbell", keyMessages, rate("send"), cRate("ib_send_bw")),
		versus("write-rate", "64 B writes, 64 to a doorbell", keyMessages, rate("write"), cRate("ib_write_bw")),
		versus("write-bw", "64 KiB writes", keyBandwidth, bandwidth("write"), cBandwidth("ib_write_bw")),
		versus("read-bw", "64 KiB reads", keyBandwidth, bandwidth("read"), cBandwidth("ib_read_bw")),
	}, extras(
		versus("stream-bw", "net.Conn, 64 KiB writes", keyBandwidth, streamBW,
			rstream(large, "-C $COUNT -I 1").messages(s.largeMessages/2, 2*large)),
		versus("tcp-bw", "net.Conn, 64 KiB writes", keyBandwidth, streamBW, tcp),
		versus("tcp-rtt", "net.Conn, 64 B round trip", keyRTT, streamRTT, tcp),
		row{name: "one-processor", work: "RC 64 B round trip at GOMAXPROCS=1", unit: unitTime,
			ours: figure{single, keyRTT}, peer: figure{auto, keyRTT}, peerName: "ours, unrestricted"},
		row{name: "busy-total", work: fmt.Sprintf("Round trips on %d busy connections", s.busy), unit: "k/s",
			ours: figure{busy, keyBusyTotal}, peer: figure{busy, keyBusyAlone}, peerName: "ours, on one"},
		row{name: "busy-fairness", work: "Round trips of the slowest of those", unit: "/s",
			ours: figure{busy, keyBusyLeast}, peer: figure{busy, keyBusyMean}, peerName: "their mean"},
		row{name: "busy-idle", work: "CPU while they all wait in Recv", unit: "%", ours: figure{busy, keyIdle}},
	)...)
}

func growthRows(s scale) []row {
	few, many := s.open[0], s.open[2]
	levels := fmt.Sprintf("-levels %d,%d,%d", few, s.open[1], many)
	growth := role("open connections", "server", "growth", fmt.Sprintf("%s -n %d -messages %d", levels, s.samples, s.roundTrips/2))
	peers := role("UD peers", "", "ud-close", levels)
	growth.slow, growth.rare, peers.slow = true, true, true
	grown := func(name, work string, t *trial, key string) row {
		return row{name: name, work: fmt.Sprintf(work, many), unit: unitTime,
			ours: figure{t, at(key, many)}, peer: figure{t, at(key, few)}, peerName: fmt.Sprintf("ours, with %d", few)}
	}
	rows := []row{
		grown("growth-handshake", "One more handshake with %d open", growth, keyHandshake),
		grown("growth-rtt", "One round trip with %d open", growth, keyRTT),
		grown("growth-ud-close", "Closing a UD endpoint with %d peers, per peer", peers, keyClose),
	}
	for _, cost := range [][3]string{
		{keyHeap, "Heap, with the buffers,", "KiB"}, {keyPinned, "Pinned memory", "KiB"}, {keyRings, "Kernel rings", "KiB"},
		{keyFDs, "Descriptors", ""}, {keyGoroutines, "Goroutines", ""},
	} {
		for _, n := range s.open {
			rows = append(rows, row{name: "cost-" + at(cost[0], n), unit: cost[2], ours: figure{growth, at(cost[0], n)},
				work: fmt.Sprintf("%s per connection (MaxMessage 64), with %d open", cost[1], n)})
		}
	}
	return rows
}

// at is the key of a figure that is measured with n connections or peers.
func at(key string, n int) string { return fmt.Sprintf("%s-%d", key, n) }
