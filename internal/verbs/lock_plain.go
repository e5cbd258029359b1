//go:build amd64 && !race

package verbs

// amd64 makes a store visible only after all earlier loads and stores. Its atomic
// store is an XCHG, which is as slow as the lock's compare-and-swap.
const plainStoreReleases = true
