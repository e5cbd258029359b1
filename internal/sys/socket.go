package sys

// Socket is a non-blocking socket's descriptor.
type Socket int

// NoSocket is the Socket that is not open.
const NoSocket Socket = -1

// Interest is what an Epoll reports of a socket, besides its errors.
type Interest uint32

// The values are those of EPOLLIN and EPOLLOUT.
const (
	Nothing  Interest = 0
	Readable Interest = 1
	Writable Interest = 4
)
