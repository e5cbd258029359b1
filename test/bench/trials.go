package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

type figures map[string]float64

// trial is a run of a server and its client. Its command lines are split at
// spaces. They and env have the variables of rig.expand.
type trial struct {
	name           string
	server, client string // there need be no server
	env            []string
	ready          func(ctx context.Context, r *rig, serverOutput string) (bool, error)
	parse          func(clientOutput string) (figures, error)
	// A C tool is tried again if it fails or hangs. Ours never is.
	foreign bool
	// A slow trial has a longer time limit, and a rare one fewer rounds.
	slow, rare bool

	// count is the variable COUNT, and pace, if set, tells how long each took.
	count int
	pace  func(figures) time.Duration
}

// roundTrips makes a trial start with n round trips.
func (t *trial) roundTrips(n int) *trial {
	t.count, t.pace = n, func(f figures) time.Duration { return time.Duration(f[keyRTT] * float64(time.Microsecond)) }
	return t
}

// messages makes a trial start with n messages, which each move size bytes.
func (t *trial) messages(n, size int) *trial {
	t.count, t.pace = n, func(f figures) time.Duration {
		return time.Duration(float64(size) / f[keyBandwidth] * float64(time.Microsecond))
	}
	return t
}

// pingpong runs scm-pingpong. The round trip is the mean, as the C tools give it.
func pingpong(flags string) *trial {
	return &trial{
		name:   "scm-pingpong " + flags,
		server: "$PINGPONG -p $PORT --timeout $TIMEOUT " + flags,
		client: "$PINGPONG -p $PORT --timeout $TIMEOUT --json $ADDR " + flags,
		ready:  saysListening,
		parse: func(output string) (figures, error) {
			var r struct {
				Verified bool
				Lost     int
				RTT      struct{ Mean float64 } `json:"rtt_us"`
				Messages float64                `json:"msgs_per_sec"`
				Bytes    float64                `json:"bytes_per_sec"`
			}
			switch err := json.Unmarshal([]byte(output), &r); {
			case err != nil:
				return nil, err
			case !r.Verified || r.Lost > 0:
				return nil, errors.New("not every payload was verified")
			}
			return figures{keyRTT: r.RTT.Mean, keyMessages: r.Messages / 1e3, keyBandwidth: r.Bytes / 1e6}, nil
		},
	}
}

// role runs this program at both ends.
func role(name, server, client, flags string) *trial {
	line := func(role string) string {
		return fmt.Sprintf("$SELF %s %s -host $ADDR -port $PORT %s", roleVerb, role, flags)
	}
	t := &trial{name: name, client: line(client), ready: saysListening, parse: func(output string) (f figures, err error) {
		err = json.Unmarshal([]byte(output), &f)
		return f, err
	}}
	if server != "" {
		t.server = line(server)
	}
	return t
}

// cTool runs a program that is a client if it is also given clientFlags. The
// groups in pattern are the numbers that convert gets.
func cTool(name, flags, clientFlags, pattern string, convert func([]float64) figures) *trial {
	re := regexp.MustCompile(pattern)
	return &trial{
		name: name, server: name + " " + flags, client: name + " " + flags + " " + clientFlags, foreign: true,
		ready: func(_ context.Context, r *rig, _ string) (bool, error) { return listensOnTCP(r.port) },
		parse: func(output string) (figures, error) {
			match := re.FindStringSubmatch(output)
			if match == nil {
				return nil, errors.New("it printed no result")
			}
			var values []float64
			for _, text := range match[1:] {
				value, err := strconv.ParseFloat(text, 64)
				if err != nil || value <= 0 {
					return nil, fmt.Errorf("its result is %s", text)
				}
				values = append(values, value)
			}
			return convert(values), nil
		},
	}
}

func ibvPingpong(name string) *trial {
	const flags = "-d $DEVICE -g $GID -p $PORT -s 64 -n $COUNT"
	return cTool(name, flags, "$ADDR", `= ([\d.]+) usec/iter`, func(us []float64) figures { return figures{keyRTT: us[0]} })
}

// perftest posts half the depth to a doorbell and signals the last, as ours does.
func perftest(name string, size, depth int) *trial {
	flags := fmt.Sprintf("-d $DEVICE -x $GID -p $PORT -F -N -s %d -n $COUNT -t %d -l %d -Q %[3]d", size, depth, depth/2)
	return cTool(name, flags, "$ADDR", `MsgRate\[Mpps\]\s+(?:\S+\s+){4}([\d.]+)`, func(millions []float64) figures {
		return figures{keyMessages: millions[0] * 1e3, keyBandwidth: millions[0] * float64(size)}
	})
}

// rstream sends -C messages one way and then the other, -I times.
func rstream(size int, counts string) *trial {
	flags := fmt.Sprintf("-p $PORT -S %d %s", size, counts)
	t := cTool("rstream", flags, "-s $ADDR", `custom .* ([\d.]+)\n`, func(usOneWay []float64) figures {
		return figures{keyRTT: 2 * usOneWay[0], keyBandwidth: float64(size) / usOneWay[0]}
	})
	t.ready = listensOnRDMA
	return t
}

// dtestcm's client first learns the server's address on this fixed TCP port.
const dtestcmPort = 15828

// dtestcm exits 0 even after failed connections, so its pattern asks for more.
func dtestcm(provider string, connections, depth int) *trial {
	name := fmt.Sprintf("dtestcm -P %s -c %d -b %d -w", provider, connections, depth)
	pattern := fmt.Sprintf(`(?s)ALL %d CONNECTED on Client.*EP create: +([\d.]+) usec avg.*CPS +([\d.]+)`, connections)
	t := cTool(name, "-p $PORT", "-h $ADDR", pattern, func(got []float64) figures {
		usToCreate, rate := got[0], got[1]
		return figures{keyRate: rate, keyRateInFull: 1 / (1/rate + usToCreate/1e6)}
	})
	if provider == "ucm" {
		t.env = []string{"LD_PRELOAD=$SHIM"}
	}
	t.ready = func(context.Context, *rig, string) (bool, error) { return listensOnTCP(dtestcmPort) }
	return t
}

func saysListening(_ context.Context, _ *rig, output string) (bool, error) {
	return strings.Contains(output, "listening on"), nil
}
