package main

import (
	"math"
	"math/bits"
	"time"
)

// Each power of two has 1<<precision buckets, so a quantile is within 0.4%.
const precision = 7

// histogram holds any number of durations in fixed memory.
type histogram struct {
	buckets       [(64 - precision) << precision]int
	count         int
	min, max, sum time.Duration
}

func bucketOf(d time.Duration) int {
	shift := max(0, bits.Len64(uint64(d))-precision-1)
	return shift<<precision + int(d>>shift)
}

func (h *histogram) add(d time.Duration) {
	if h.count == 0 || d < h.min {
		h.min = d
	}
	h.max = max(h.max, d)
	h.sum += d
	h.count++
	h.buckets[bucketOf(d)]++
}

// middle returns the midpoint of a bucket, within the durations that were seen.
func (h *histogram) middle(bucket int) time.Duration {
	shift := max(0, bucket>>precision-1)
	low := time.Duration(bucket-shift<<precision) << shift
	return min(max(low+1<<shift/2, h.min), h.max)
}

// quantile returns the least duration that a fraction q of all do not exceed.
func (h *histogram) quantile(q float64) time.Duration {
	rank := int(math.Ceil(q * float64(h.count)))
	for bucket, n := range &h.buckets {
		rank -= n
		if rank <= 0 {
			return h.middle(bucket)
		}
	}
	return h.max
}

// band counts the durations below a limit that no earlier band has counted.
type band struct {
	below time.Duration
	count int
}

// bands groups the durations under the limits 1, 2, 5, 10, 20 and so on, and
// leaves the empty groups out.
func (h *histogram) bands() (bands []band) {
	decade, steps, step := time.Duration(1), [...]time.Duration{1, 2, 5}, 0
	for bucket, n := range &h.buckets {
		if n == 0 {
			continue
		}
		for h.middle(bucket) >= decade*steps[step] {
			step++
			if step == len(steps) {
				decade, step = decade*10, 0
			}
		}
		if limit := decade * steps[step]; len(bands) == 0 || bands[len(bands)-1].below != limit {
			bands = append(bands, band{below: limit})
		}
		bands[len(bands)-1].count += n
	}
	return bands
}
