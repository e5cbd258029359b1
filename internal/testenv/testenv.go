// Package testenv reads the variables that say how thorough a test run is.
package testenv

import (
	"os"
	"testing"
)

// StrictVariable makes a test fail where it would skip.
const StrictVariable = "PURERDMA_STRICT"

// Strict reports whether StrictVariable is on.
func Strict() bool { return on(StrictVariable) }

// Soak reports whether tests run in their long forms.
func Soak() bool { return on("PURERDMA_SOAK") }

func on(variable string) bool {
	value := os.Getenv(variable)
	return value != "" && value != "0"
}

// Lack ends a test that this machine cannot run: it skips, or fails if Strict.
func Lack(t testing.TB, why string) {
	t.Helper()
	if Strict() {
		t.Fatal(why)
	}
	t.Skip(why)
}
