// Package twohosts tests the library across a faulty wire between two guests.
package twohosts

import (
	"testing"

	"github.com/purerdma/purerdma/test/rxe"
)

func TestMain(m *testing.M) {
	rxe.RegisterRole("server", serve)
	rxe.Main(m, rxe.TwoHosts())
}
