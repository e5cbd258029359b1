package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// samples holds the values of each figure, by round.
type samples map[figure]map[int]float64

func (s samples) add(t *trial, round int, got figures) {
	for key, value := range got {
		f := figure{t, key}
		if s[f] == nil {
			s[f] = map[int]float64{}
		}
		s[f][round] = value
	}
}

func (s samples) values(f figure) []float64 { return slices.Collect(maps.Values(s[f])) }

// speeds has how many times as fast ours was, for each round that measured both figures.
func (s samples) speeds(r row) (speeds []float64) {
	for round, ours := range s[r.ours] {
		peer, ok := s[r.peer][round]
		switch {
		case ok && r.unit == unitTime:
			speeds = append(speeds, peer/ours)
		case ok:
			speeds = append(speeds, ours/peer)
		}
	}
	return speeds
}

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
	text := strings.TrimSpace(number(median(values)) + unit)
	if len(values) > 1 {
		text += fmt.Sprintf(" (%s to %s)", number(slices.Min(values)), number(slices.Max(values)))
	}
	return text
}

// tables has one table of comparisons, and one of figures that stand alone.
func tables(rows []row, measured samples) string {
	var compared, alone strings.Builder
	for _, r := range rows {
		ours, peer := measured.values(r.ours), measured.values(r.peer)
		if r.peer.trial == nil {
			fmt.Fprintf(&alone, "| %s | %s | %d |\n", r.work, spread(ours, " "+r.unit), len(ours))
			continue
		}
		speeds := measured.speeds(r)
		fmt.Fprintf(&compared, "| %s | %s | %s | %s | %s | %d |\n", r.work, spread(ours, " "+r.unit),
			cmp.Or(r.peerName, r.peer.trial.name), spread(peer, " "+r.unit), spread(speeds, "x"), len(speeds))
	}
	var text string
	if compared.Len() > 0 {
		text += "\n| Work | Ours | Against | Its figure | Our speed | Runs |\n|---|---|---|---|---|---|\n" + compared.String()
	}
	if alone.Len() > 0 {
		text += "\n| Cost | Ours | Runs |\n|---|---|---|\n" + alone.String()
	}
	return text
}
