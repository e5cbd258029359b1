//go:build !amd64 || race

package verbs

// Other architectures need an atomic store, and the race detector must see one.
const plainStoreReleases = false
