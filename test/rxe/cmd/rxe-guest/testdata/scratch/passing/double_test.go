package passing

import (
	"flag"
	"fmt"
	"os"
	"testing"

	"github.com/purerdma/purerdma/test/rxe"
)

var word = flag.String("word", "", "a flag of this module's own")

func TestMain(m *testing.M) { rxe.Main(m) }

func TestChosen(t *testing.T) {
	link := rxe.RequireGuest(t)
	input, err := os.ReadFile("testdata/input.txt")
	if err != nil {
		t.Fatal(err)
	}
	fmt.Printf("%s %q %q %d\n", link.Name, *word, input, double(21))
	if err := os.WriteFile("testdata/golden.txt", []byte("from the guest"), 0o644); err != nil {
		t.Fatal(err)
	}
}

func TestLeftOut(t *testing.T) { t.Error("-run was lost") }
