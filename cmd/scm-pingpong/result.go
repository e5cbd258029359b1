package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"time"
)

// work is what the client's and the server's JSON have in common.
type work struct {
	Transport string `json:"transport"`
	Op        string `json:"op"`
	Mode      string `json:"mode"`
	CM        string `json:"cm"`
	Size      int    `json:"size"`
	Iters     int    `json:"iters"`
	Error     string `json:"error,omitempty"`
}

// result is a client's JSON.
type result struct {
	work
	Depth       int      `json:"depth"`
	Wait        string   `json:"wait"`
	Verified    bool     `json:"verified"`
	Interrupted bool     `json:"interrupted"`
	Lost        int      `json:"lost"`
	Late        int      `json:"late"`
	Seconds     float64  `json:"seconds"`
	RTT         summary  `json:"rtt_us"`
	Connect     *summary `json:"connect_us,omitempty"`
	Messages    float64  `json:"msgs_per_sec,omitempty"`
	Bytes       float64  `json:"bytes_per_sec,omitempty"`
	Connections float64  `json:"conns_per_sec,omitempty"`
	Local       endInfo  `json:"local,omitzero"`
	Remote      endInfo  `json:"remote,omitzero"`

	PortErrors portErrors `json:"port_errors,omitempty"`
}

// served is a server's JSON, for one client.
type served struct {
	work
	Client string `json:"client"`
}

// summary is a histogram in microseconds.
type summary struct {
	Min  float64 `json:"min"`
	Mean float64 `json:"mean"`
	P50  float64 `json:"p50"`
	P99  float64 `json:"p99"`
	Max  float64 `json:"max"`
}

// endInfo describes one end of a run.
type endInfo struct {
	Address string `json:"address,omitempty"`
	Device  string `json:"device,omitempty"`
	GID     string `json:"gid"` // "::" for a path with no GRH
	LID     uint16 `json:"lid,omitempty"`
	QPN     uint32 `json:"qpn"`
	MTU     int    `json:"mtu,omitempty"`
}

func (e endInfo) String() string {
	text := fmt.Sprintf("GID %s, QPN %#06x", e.GID, e.QPN)
	if e.LID != 0 {
		text = fmt.Sprintf("LID %d, %s", e.LID, strings.TrimPrefix(text, "GID ::, "))
	}
	if e.Address != "" {
		text = e.Address + ", " + text
	}
	if e.Device != "" {
		text += fmt.Sprintf(", %s, MTU %d", e.Device, e.MTU)
	}
	return text
}

func (p plan) describe(manager string, iters int, err error) work {
	w := work{Transport: "rc", Op: opNames[p.op], Mode: "latency", CM: manager, Size: p.size, Iters: iters, Error: errorText(err)}
	switch {
	case p.mode == modeUD:
		w.Transport = "ud"
	case p.mode == modeConnections:
		w.Mode = "connections"
	case p.bandwidth:
		w.Mode = "bandwidth"
	}
	if p.mode == modeStream {
		w.Mode = "stream-" + w.Mode
	}
	return w
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func (s *session) result(err error) served {
	return served{s.plan.describe(s.options.manager, int(s.done.Load()), err), s.request.RemoteAddr().String()}
}

func (c *client) result(manager string, err error) result {
	done := int(c.done.Load())
	r := result{
		work: c.plan.describe(manager, done+c.lost, err), Depth: c.plan.depth, Wait: waitNames[c.plan.wait],
		Verified: err == nil, Interrupted: c.stopping.Load(), Lost: c.lost, Late: c.late,
		Seconds: c.elapsed.Seconds(), RTT: c.rtt.summary(), Local: c.local, Remote: c.remote, PortErrors: c.portErrors,
	}
	if c.elapsed == 0 {
		return r
	}
	if rate := float64(done) / r.Seconds; c.handshakes != nil {
		r.Connections, r.Connect = rate, new(c.handshakes.summary())
	} else {
		r.Messages, r.Bytes = rate, rate*float64(r.Size)
	}
	return r
}

func (h *histogram) summary() summary {
	us := func(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
	return summary{us(h.min), us(h.sum / time.Duration(max(h.count, 1))), us(h.quantile(0.5)), us(h.quantile(0.99)), us(h.max)}
}

func (s summary) String() string {
	return fmt.Sprintf("min %.1f, median %.1f, p99 %.1f, max %.1f us", s.Min, s.P50, s.P99, s.Max)
}

func writeJSON[T result | served | diagnosis](w io.Writer, value T) error {
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

func (c *client) text(r result) string {
	if r.Iters == 0 {
		return ""
	}
	var b strings.Builder
	fmt.Fprintf(&b, "%v: %d x %d bytes in %.3f s, %s\n", c.plan, r.Iters, r.Size, r.Seconds, c.outcome(r))
	timed, shown := "round trip:", &c.rtt
	switch {
	case r.Connect != nil:
		fmt.Fprintf(&b, "throughput:  %.1f connections/s, %d at a time\nhandshake:   %v\n", r.Connections, r.Depth, r.Connect)
		shown = c.handshakes
	case c.plan.bandwidth && c.plan.mode == modeStream:
		timed = "each write:"
	case c.plan.bandwidth:
		timed = "each batch:"
	}
	fmt.Fprintf(&b, "%-13s%v\n", timed, r.RTT)
	if r.Connect == nil {
		fmt.Fprintf(&b, "throughput:  %.0f messages/s, %.2f MB/s\n", r.Messages, r.Bytes/1e6)
	}
	const width = 40
	for _, band := range shown.bands() {
		bar := strings.Repeat("#", (width*band.count+shown.count-1)/shown.count)
		fmt.Fprintf(&b, "  < %6s  %-*s %d\n", strings.Replace(band.below.String(), "µ", "u", 1), width, bar, band.count)
	}
	return b.String()
}

func (c *client) outcome(r result) string {
	text := "verified"
	if !r.Verified {
		text = "NOT verified"
	}
	if c.plan.mode == modeUD {
		text += fmt.Sprintf(", %d lost", r.Lost)
	}
	if r.Late > 0 {
		text += fmt.Sprintf(", %d late", r.Late)
	}
	if r.Interrupted {
		text += ", interrupted"
	}
	return text
}
