package manager_test

import (
	"testing"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

func TestMain(m *testing.M) { device.Main(m) }

func TestExampleRuns(t *testing.T) { cmtest.RunExample(t, Example, "hello\nhello\n") }
