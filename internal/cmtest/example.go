package cmtest

import (
	"io"
	"os"
	"testing"

	"github.com/purerdma/purerdma/test/rxe"
)

// RunExample runs an Example that needs a device, and checks what it prints.
// Such an Example has no Output comment, or it would fail where tests skip.
func RunExample(t *testing.T, example func(), want string) {
	t.Helper()
	rxe.CheckLeaks(t)
	rxe.RequireGuest(t) // it opens "the only device"
	r, w, err := os.Pipe()
	Check(t, err)
	defer r.Close()
	func() {
		defer w.Close()
		defer func(stdout *os.File) { os.Stdout = stdout }(os.Stdout)
		os.Stdout = w
		example()
	}()
	if got, err := io.ReadAll(r); string(got) != want || err != nil {
		t.Errorf("it printed %q (%v), want %q", got, err, want)
	}
}
