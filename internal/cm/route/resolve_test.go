package route

import (
	"fmt"
	"strings"
	"testing"
)

func TestAddressesResolveWithoutANameServer(t *testing.T) {
	for address, want := range map[string]string{
		"10.0.0.1:7":          "[10.0.0.1:7]",
		"[::ffff:10.0.0.1]:7": "[10.0.0.1:7]",
		"[fe80::1%eth0]:7":    "[[fe80::1%eth0]:7]",
		"169.254.0.1:7":       "[169.254.0.1:7]",
		"LocalHost.:7":        "[127.0.0.1:7 [::1]:7]",
		":7":                  "[127.0.0.1:7]",
		"0.0.0.0:7":           "[127.0.0.1:7]",
		"[::]:7":              "[[::1]:7]",
	} {
		if got, err := ResolveDial(t.Context(), address); err != nil || fmt.Sprint(got) != want {
			t.Errorf("%s gives %v, %v; want %s", address, got, err, want)
		}
	}
}

func TestMalformedAddressesSayHowToWriteThem(t *testing.T) {
	for address, want := range map[string]string{
		"":               "write host:port",
		"db1":            "write host:port",
		"fd00::1:7":      "[v6]:port",
		"[fe80::1]:7":    "[fe80::1%eth0]:7",
		"10.0.0.1:70000": "invalid port",
	} {
		if got, err := Resolve(t.Context(), address); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v, %v; want %q", address, got, err, want)
		}
	}
}
