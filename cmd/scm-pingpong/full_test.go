package main

import (
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cmd/scm-pingpong/internal/selftest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
)

// verbSteps and stepsPerManager are the numbers of steps that the manual gives.
const verbSteps, stepsPerManager = 50, 11

func TestFullCheckPassesOnEveryPort(t *testing.T) {
	device.OneKernel(t, "package uverbs tries each step on each kernel")
	device.CheckLeaks(t)
	device.RequireIsolated(t)
	// Whether the counters wrap in time depends on the load. Package selftest runs that step without a limit.
	lacks := regexp.MustCompile(`^RC wrap .*: the device is too slow|^UC type 2 window, local invalidate: .*unsupported`)
	if device.OnModel() {
		lacks = regexp.MustCompile(`^RC wrap .*: the device is too slow|^--cm cma .*rdma_cm cannot be opened`)
	}
	p := embed(t, "--check --full --json").exits(exitOK)
	d := decode[diagnosis](p)
	assert.Equal(t, new(true), d.Passed)
	require.NotEmpty(t, d.Devices)
	for _, dev := range d.Devices {
		require.Len(t, dev.Ports[0].Steps, verbSteps+stepsPerManager*len(managerNames), dev.Name)
		for _, step := range dev.Ports[0].Steps {
			if step.Outcome != selftest.Pass {
				assert.Equal(t, selftest.NotRun, step.Outcome, dev.Name)
				assert.Regexp(t, lacks, step.Name+": "+step.Reason, dev.Name)
			}
		}
	}
	assert.Subset(t, keys("", decode[any](p)), strings.Fields("passed devices.ports.steps.name devices.ports.steps.result devices.ports.steps.seconds"))
}

func TestFullCheckFailsOnAFaultThatThePlainCheckMisses(t *testing.T) {
	link := device.OnlyModel(t, "it injects a fault")
	device.CheckLeaks(t)
	t.Cleanup(func() { assert.NoError(t, model.Reset()) })
	require.NoError(t, model.FailCommand("CREATE_SRQ", 1, syscall.EIO))
	text := embed(t, "--check --full -d "+link.Name).exits(exitFailure, "1 of the steps failed").stdout.String()
	assert.Contains(t, text, "\nusable: mlx5_0\nmlx5_0 port 1, driver mlx5, firmware 16.35.0000:\n  pass     RC send\n")
	assert.Regexp(t, `\n  FAIL     RC shared receive queue: .*input/output error.*\n  pass     RC CQ resize\n`, text)
	assert.Regexp(t, `\n  not run  --cm cma -n 40: .*rdma_cm cannot be opened\n`, text)
	assert.Regexp(t, `\nsteps: \d+ passed, 1 failed, \d+ not run\n$`, text)
}

func TestFullCheckEndsOnAFabricThatDropsEverything(t *testing.T) {
	link := device.OnlyModel(t, "it injects a fault")
	t.Cleanup(func() { assert.NoError(t, model.Reset()) })
	require.NoError(t, model.Cut(true))
	d := decode[diagnosis](embed(t, "--check --full --json --timeout 100ms -d "+link.Name).exits(exitFailure, "no RDMA device is usable"))
	assert.Equal(t, new(false), d.Passed)
	for _, step := range d.Devices[0].Ports[0].Steps {
		assert.NotEqual(t, selftest.Pass, step.Outcome, step.Name)
		assert.NotEmpty(t, step.Reason, step.Name)
	}
}
