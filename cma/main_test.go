package cma

import (
	"testing"

	"github.com/purerdma/purerdma/test/rxe"
)

func TestMain(m *testing.M) { rxe.Main(m, rxe.TwoHosts()) }
