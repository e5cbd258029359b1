package failing

import (
	"flag"
	"testing"

	"github.com/purerdma/purerdma/test/rxe"
)

var word = flag.String("word", "", "a flag of this module's own")

func TestMain(m *testing.M) { rxe.Main(m) }

func TestChosen(t *testing.T) {
	t.Errorf("failing on %s with %s", rxe.RequireGuest(t).Name, *word)
}
