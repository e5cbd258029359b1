package main

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/purerdma/purerdma/manager"
)

// portErrors holds a port's counters of lost, repeated and refused packets, by the kernel's names.
type portErrors map[string]uint64

// errorCounter matches those names, of which each driver has its own.
var errorCounter = regexp.MustCompile(`(?i)err(ors?)?(_|$)|out_of_|duplicate|retrans|retries|discard|drop|downed|icrc`)

// readPortErrors leaves out what cannot be read, and flushed requests, which every Close causes.
func readPortErrors(a manager.Adapter) portErrors {
	counters, _ := a.Device().Counters(a.Port())
	found := portErrors{}
	maps.Copy(found, counters.Port)
	maps.Copy(found, counters.Hardware)
	maps.DeleteFunc(found, func(name string, _ uint64) bool {
		return !errorCounter.MatchString(name) || strings.Contains(name, "flush")
	})
	return found
}

// since returns the growth of the counters that have grown.
func (e portErrors) since(before portErrors) portErrors {
	grown := portErrors{}
	for name, was := range before {
		if e[name] > was {
			grown[name] = e[name] - was
		}
	}
	return grown
}

func (e portErrors) String() string {
	var texts []string
	for _, name := range slices.Sorted(maps.Keys(e)) {
		texts = append(texts, fmt.Sprintf("%s +%d", name, e[name]))
	}
	return cmp.Or(strings.Join(texts, ", "), "none counted")
}
