package uverbs

import (
	"fmt"
	"strings"
)

// enumName names value n of an enum.
func enumName(kind string, names []string, n int) string {
	if n >= 0 && n < len(names) && names[n] != "" {
		return names[n]
	}
	return fmt.Sprintf("%s(%d)", kind, n)
}

// flagNames names a set of bits; names[i] is the name of bit i.
func flagNames(names []string, bits uint32) string {
	var set []string
	for i, name := range names {
		if bit := uint32(1) << i; bits&bit != 0 && name != "" {
			set = append(set, name)
			bits &^= bit
		}
	}
	if bits != 0 || len(set) == 0 {
		set = append(set, fmt.Sprintf("%#x", bits))
	}
	return strings.Join(set, "|")
}
