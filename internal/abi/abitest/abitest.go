// Package abitest holds Go's idea of a C interface against its headers, by
// having the C compiler assert each size, offset and constant.
package abitest

import (
	"cmp"
	"fmt"
	"os/exec"
	"reflect"
	"strings"
	"testing"

	"github.com/purerdma/purerdma/internal/testenv"
)

// Facts are C expressions that must be true, or #error lines.
type Facts []string

// Const says that the C expression c has Go's value.
func Const[T ~int | ~uint8 | ~uint16 | ~uint32 | ~uint64 | ~uintptr](value T, c string) Facts {
	return Facts{fmt.Sprintf("(%s) == %d", c, uint64(value))}
}

// Struct says that T has the size of the C struct, and that each of its named
// fields has the offset and size of its member there.
//
// members lists the members, separated by white space. One whose name differs
// from its field's by more than case and underscores is written Field=member.
// A field that covers several is written Field=first..last. A field that is
// left out is an error.
func Struct[T any](c, members string) Facts {
	t := reflect.TypeFor[T]()
	return append(fields(t, c, "", members), fmt.Sprintf("sizeof(struct %s) == %d", c, t.Size()))
}

// Variant is [Struct] for a T that lies over the start of one member of the C
// struct, as in a union.
func Variant[T any](c, member, members string) Facts {
	return fields(reflect.TypeFor[T](), c, member, members)
}

func fields(t reflect.Type, c, within, members string) (facts Facts) {
	start, prefix := "0", ""
	if within != "" {
		start, prefix = fmt.Sprintf("offsetof(struct %s, %s)", c, within), within+"."
	}
	memberOf := map[string]string{}
	for _, entry := range strings.Fields(members) {
		field, member, renamed := strings.Cut(entry, "=")
		if !renamed {
			member = field
		}
		memberOf[strings.ToLower(strings.ReplaceAll(field, "_", ""))] = member
	}
	for field := range t.Fields() {
		switch member := memberOf[strings.ToLower(field.Name)]; {
		case field.Name == "_":
		case member == "":
			facts = append(facts, fmt.Sprintf("#error %v.%s is given no member of struct %s", t, field.Name, c))
		default:
			first, last, _ := strings.Cut(member, "..")
			first, last = prefix+first, prefix+cmp.Or(last, first)
			facts = append(facts,
				fmt.Sprintf("offsetof(struct %s, %s) == %s + %d", c, first, start, field.Offset),
				fmt.Sprintf("offsetof(struct %s, %s) + sizeof(((struct %[1]s *)0)->%[2]s) == %s + %d",
					c, last, start, field.Offset+field.Type.Size()))
		}
	}
	return facts
}

// Check fails the test unless every fact holds with the headers, which are
// separated by white space. Without a C compiler or the headers it skips,
// unless PURERDMA_STRICT is set, as it is by `make test`.
func Check(t testing.TB, headers string, facts ...Facts) {
	t.Helper()
	if err := compile(headers); err != nil {
		testenv.Lack(t, fmt.Sprintf("needs a C compiler and %s, which `make test` installs: %v", headers, err))
	}
	if err := compile(headers, facts...); err != nil {
		t.Error(err)
	}
}

func compile(headers string, facts ...Facts) error {
	var source strings.Builder
	for _, header := range strings.Fields("stddef.h " + headers) {
		fmt.Fprintf(&source, "#include <%s>\n", header)
	}
	for _, group := range facts {
		for _, fact := range group {
			if strings.HasPrefix(fact, "#") {
				fmt.Fprintln(&source, fact)
			} else {
				fmt.Fprintf(&source, "_Static_assert(%s, %q);\n", fact, fact)
			}
		}
	}
	cc := exec.Command("cc", "-fsyntax-only", "-x", "c", "-")
	cc.Stdin = strings.NewReader(source.String())
	if out, err := cc.CombinedOutput(); err != nil {
		return fmt.Errorf("cc: %w\n%s", err, out)
	}
	return nil
}
