package main

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// samples holds a value for each round in which a figure was measured.
type samples map[figure][]float64

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func number(x float64) string {
	switch {
	case x >= 100:
		return strconv.FormatFloat(x, 'f', 0, 64)
	case x >= 10:
		return strconv.FormatFloat(x, 'f', 1, 64)
	}
	return strconv.FormatFloat(x, 'f', 2, 64)
}

// spread gives the median, and the least and the greatest.
func spread(values []float64, unit string) string {
	if len(values) == 0 {
		return "failed"
	}
	text := strings.TrimSpace(number(median(values)) + " " + unit)
	if len(values) > 1 {
		text += fmt.Sprintf(" (%s to %s)", number(slices.Min(values)), number(slices.Max(values)))
	}
	return text
}

func (t target) judge(ratio float64) string {
	verdict := map[bool]string{true: "met", false: "MISSED"}
	switch {
	case t.atMost != 0:
		return fmt.Sprintf("at most %gx: %s", t.atMost, verdict[ratio <= t.atMost])
	case t.atLeast != 0:
		return fmt.Sprintf("at least %gx: %s", t.atLeast, verdict[ratio >= t.atLeast])
	}
	return ""
}

// tables has one table of comparisons, and one of figures that stand alone.
func tables(rows []row, measured samples) string {
	var compared, alone strings.Builder
	for _, r := range rows {
		ours, peer := measured[r.ours], measured[r.peer]
		if r.peer.trial == nil {
			fmt.Fprintf(&alone, "| %s | %s | %d |\n", r.work, spread(ours, r.unit), len(ours))
			continue
		}
		var ratio, verdict string
		if len(ours) > 0 && len(peer) > 0 {
			x := median(ours) / median(peer)
			ratio, verdict = fmt.Sprintf("%.2fx", x), r.target.judge(x)
		}
		fmt.Fprintf(&compared, "| %s | %s | %s | %s | %s | %s | %d |\n", r.work, spread(ours, r.unit),
			cmp.Or(r.peerName, r.peer.trial.name), spread(peer, r.unit), ratio, verdict, min(len(ours), len(peer)))
	}
	var text string
	if compared.Len() > 0 {
		text += "\n| Work | Ours | Against | Its figure | Ratio | Target | Runs |\n|---|---|---|---|---|---|---|\n" + compared.String()
	}
	if alone.Len() > 0 {
		text += "\n| Cost | Ours | Runs |\n|---|---|---|\n" + alone.String()
	}
	return text
}
