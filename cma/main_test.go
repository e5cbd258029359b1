package cma

import (
	"testing"

	"github.com/purerdma/purerdma/test/fixture/device"
)

func TestMain(m *testing.M) { device.Main(m, device.TwoHosts()) }
