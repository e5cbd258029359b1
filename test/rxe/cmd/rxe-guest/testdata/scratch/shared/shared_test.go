package shared

import (
	"bytes"
	"fmt"
	"os"
	"testing"

	"github.com/purerdma/purerdma/test/rxe"
)

func TestMain(m *testing.M) { rxe.Main(m) }

func TestBoot(t *testing.T) {
	rxe.RequireGuest(t)
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	word, err := os.ReadFile("word")
	fmt.Printf("boot %s read %s", bytes.TrimSpace(boot), word)
	if err != nil || string(word) == "fail\n" {
		t.Fatal(err)
	}
}
