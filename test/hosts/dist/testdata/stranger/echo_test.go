package stranger

import (
	"io"
	"testing"

	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/rxe"
)

func TestMain(m *testing.M) { rxe.Main(m) }

func TestEcho(t *testing.T) {
	link := rxe.Require(t)
	a, err := scm.Open(link.Name, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer a.Close()
	l, err := a.ListenStream(link.Addr.String()+":0", nil)
	if err != nil {
		t.Fatal(err)
	}
	go func() {
		if conn, err := l.Accept(); err == nil {
			io.WriteString(conn, "hello")
			conn.Close()
		}
	}()
	conn, err := a.DialStream(t.Context(), l.Addr().String(), nil)
	if err != nil {
		t.Fatal(err)
	}
	if got, err := io.ReadAll(conn); string(got) != "hello" || err != nil {
		t.Fatalf("got %q: %v", got, err)
	}
}
