package main

import (
	"errors"
	"flag"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

var benchProgram, pingpongProgram, shim string

func TestMain(m *testing.M) {
	flag.Parse()
	if !device.Full() {
		m.Run()
		return
	}
	benchProgram, pingpongProgram = cmtest.BuildProgram("test/bench"), cmtest.BuildProgram("cmd/scm-pingpong")
	shim = benchProgram + ".ucmshim.so"
	if !rxe.InGuest() {
		// If this fails, so do the rows that need it.
		gcc := exec.Command("gcc", "-O2", "-shared", "-fPIC", "-o", shim, "../ucm/testdata/ucmshim.c", "-ldl")
		gcc.Stderr = os.Stderr
		_ = gcc.Run()
	}
	rxe.Main(m)
}

func TestEveryRowRuns(t *testing.T) {
	device.OnlyFull(t, "it runs every benchmark")
	rxe.RequireGuest(t)
	var progress strings.Builder
	cmd := exec.CommandContext(t.Context(), benchProgram, "-program", pingpongProgram, "-shim", shim, "-tiny", "-rounds", "1", "-timeout", "2m")
	cmd.Stderr = &progress
	table, err := cmd.Output()
	t.Logf("%s%s", &progress, table)
	require.NoError(t, err)
	got, want := strings.Count(string(table), " | 1 |\n"), len(allRows(tinyScale))
	assert.Equal(t, want, got)
}

func TestOnlyAForeignToolIsTriedAgain(t *testing.T) {
	for foreign, want := range map[bool]int{true: foreignAttempts, false: 1} {
		r, runs := &rig{settings: settings{timeout: cmtest.Patience}}, 0
		_, err := r.attempt(t.Context(), &trial{name: "true", client: "true", foreign: foreign, parse: func(string) (figures, error) {
			runs++
			return nil, errors.ErrUnsupported
		}})
		assert.Equal(t, want, runs)
		assert.ErrorIs(t, err, errors.ErrUnsupported)
	}
}

func TestARunThatHangsIsKilled(t *testing.T) {
	r := &rig{settings: settings{timeout: 100 * time.Millisecond}}
	_, err := r.run(t.Context(), &trial{client: "sleep 3600"})
	assert.ErrorContains(t, err, "has not ended after 100ms")
}

func TestSpeedIsTheMedianOfTheRoundsAndAboveOneIsFaster(t *testing.T) {
	ours, peer, broken := &trial{}, &trial{name: "C"}, &trial{}
	got := tables([]row{
		versus("", "time", keyRTT, ours, peer),
		versus("", "rate", keyRate, ours, peer),
		versus("", "none", keyRate, broken, peer),
	}, samples{
		{ours, keyRTT}: {0: 90, 1: 10, 2: 20, 3: 20}, {peer, keyRTT}: {0: 30, 1: 20, 3: 25},
		{ours, keyRate}: {0: 300}, {peer, keyRate}: {0: 200},
	})
	const want = "| time | 20.0 us (10.0 to 90.0) | C | 25.0 us (20.0 to 30.0) | 1.25x (0.33 to 2.00) | 3 |\n" +
		"| rate | 300 /s | C | 200 /s | 1.50x | 1 |\n" +
		"| none | failed | C | 200 /s | failed | 0 |\n"
	assert.True(t, strings.HasSuffix(got, want), "the table is%s\nand should end with\n%s", got, want)
}

func TestDtestcmIsAlsoTimedWithTheMakingOfItsEndpoints(t *testing.T) {
	got, err := dtestcm("scm", 4, 100).parse(" ALL 4 CONNECTED on Client!\n EVD create:  7.00 usec\n EP create:  250.00 usec avg\n" +
		" EP free:  9.00 usec avg\n Connections:  1000.00 usec, CPS 1000.00 Total 0.00 secs\n")
	require.NoError(t, err)
	assert.InDeltaMapValues(t, figures{keyRate: 1000, keyRateInFull: 800}, got, 0.01)
}

func TestComparedTrialsShareAGroup(t *testing.T) {
	a, b, c, alone := &trial{}, &trial{}, &trial{}, &trial{}
	groups := groupsOf([]row{
		versus("", "", keyRTT, a, b), {ours: figure{alone, keyRTT}},
		versus("", "", keyRTT, c, a), versus("", "", keyRTT, b, b),
	})
	assert.Len(t, groups, 2)
	assert.Equal(t, []*trial{alone}, groups[0])
	assert.Len(t, groups[1], 3)
}
