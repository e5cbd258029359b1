// Overhead measures the processor time that the library spends on a message, beside
// Debian's libmlx5, or with -members the speed of groups, and prints the result as
// Markdown. It needs no device: the ConnectX model makes the queues and then idles,
// and the benchmark writes the completions itself. The doorbell page is RAM, so no
// figure is a NIC's speed. docs/performance.md describes the method.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"time"

	"github.com/purerdma/purerdma/test/fixture/model"
)

var modelConfig = model.Config{Devices: []model.LinkLayer{model.InfiniBand}, NoMemlock: true}

type settings struct {
	rows, profile string
	time          time.Duration
	scaling       bool
	members       int
}

func main() {
	log.SetFlags(0)
	var s settings
	flag.StringVar(&s.rows, "rows", "", "run only the rows that match this `regexp`, of send, inline, batch, receive, empty, rc and stream")
	flag.DurationVar(&s.time, "time", 50*time.Second, "how long to measure")
	flag.BoolVar(&s.scaling, "scaling", true, "also run each row on two goroutines, which needs two idle cores")
	flag.IntVar(&s.members, "members", 0, "measure groups instead: events with up to this `many` members, and echoes on a tenth of them")
	flag.StringVar(&s.profile, "cpuprofile", "", "write a CPU profile to this `file`")
	flag.Parse()
	if flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	if !model.Inside() {
		os.Exit(model.Reexec(modelConfig))
	}
	benchmark := run
	if s.members != 0 {
		benchmark = runGroups
	}
	if err := benchmark(s); err != nil {
		log.Fatal(err)
	}
}

func run(s settings) error {
	pattern, err := regexp.Compile(s.rows)
	if err != nil {
		return fmt.Errorf("-rows: %w", err)
	}
	chosen := slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return !pattern.MatchString(r.name) })
	if len(chosen) == 0 {
		return fmt.Errorf("no row matches %q; see -help", s.rows)
	}
	dir, err := os.MkdirTemp("", "overhead")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir) //nolint:errcheck // it is temporary
	program := filepath.Join(dir, "libmlx5")
	err = compile(program)
	if err != nil {
		return err
	}
	var peers [2]*peer
	for i := range peers {
		peers[i], err = startPeer(program)
		if err != nil {
			return err
		}
		defer peers[i].stop()
	}
	trials, err := prepare(chosen)
	if err != nil {
		return err
	}
	err = profiled(s.profile, func() error { return measure(trials, peers, s) })
	if err == nil {
		report(trials, s)
	}
	return err
}

func profiled(name string, f func() error) error {
	if name == "" {
		return f()
	}
	file, err := os.Create(name)
	if err != nil {
		return err
	}
	err = pprof.StartCPUProfile(file)
	if err == nil {
		err = f()
		pprof.StopCPUProfile()
	}
	return errors.Join(err, file.Close())
}

// quartiles returns the lower quartile, the median and the upper quartile.
func quartiles(values []float64) (low, median, high float64) {
	sorted, last := slices.Sorted(slices.Values(values)), len(values)-1
	return sorted[last/4], sorted[last/2], sorted[last-last/4]
}

func spread(ratios []float64) string {
	low, median, high := quartiles(ratios)
	return fmt.Sprintf("%.2fx (%.2f to %.2f)", median, low, high)
}

func report(trials []*trial, s settings) {
	fmt.Printf("Processor time on the idle ConnectX model, not on a NIC: %s, %s, %d cores. "+
		"Medians of %d rounds, with quartiles. Above 1x ours is faster.\n\n", runtime.Version(), runtime.GOARCH, runtime.NumCPU(), len(trials[0].speed))
	fmt.Print("| Work | Ours | libmlx5 | Our speed |\n|---|---|---|---|\n")
	for _, t := range trials {
		_, ours, _ := quartiles(t.ours)
		_, theirs, _ := quartiles(t.theirs)
		fmt.Printf("| %s | %.1f ns | %.1f ns | %s |\n", t.work, ours, theirs, spread(t.speed))
	}
	if !s.scaling {
		return
	}
	fmt.Print("\n| Rate of two over that of one | Our goroutines | libmlx5's processes |\n|---|---|---|\n")
	for _, t := range trials {
		fmt.Printf("| %s | %s | %s |\n", t.work, spread(t.ourGain), spread(t.theirGain))
	}
}
