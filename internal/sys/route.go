package sys

// Route is an entry of the kernel's routing tables.
type Route struct {
	// Bits is the length of its prefix, which is zero for a default route.
	Bits int
	// MTU is zero unless the route sets one.
	MTU int
}
