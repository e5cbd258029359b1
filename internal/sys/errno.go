package sys

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"syscall"
)

// ErrUnsupported is the error of a platform on which RDMA cannot be used.
var ErrUnsupported = Unavailable(fmt.Errorf("%w: RDMA needs 64-bit little-endian Linux, and this is %s/%s",
	errors.ErrUnsupported, runtime.GOOS, runtime.GOARCH))

// ErrUnavailable is uverbs.ErrUnavailable.
var ErrUnavailable = errors.New("RDMA is not available here")

// Unavailable returns an error with err's text that also matches ErrUnavailable.
func Unavailable(err error) error { return unavailable{err} }

type unavailable struct{ error }

func (u unavailable) Unwrap() error      { return u.error }
func (unavailable) Is(target error) bool { return target == ErrUnavailable }

// Invalid returns the error for a refused argument. It is both EINVAL, which the
// kernel would have said, and os.ErrInvalid.
func Invalid(format string, args ...any) error { return invalid(fmt.Sprintf(format, args...)) }

type invalid string

func (e invalid) Error() string { return string(e) + ": " + EINVAL.Error() }
func (invalid) Unwrap() []error { return []error{EINVAL, os.ErrInvalid} }

// Errno is a system call's error number.
type Errno = syscall.Errno

// The error numbers that the library tests for or returns.
const (
	EACCES          = syscall.EACCES
	EADDRINUSE      = syscall.EADDRINUSE
	EADDRNOTAVAIL   = syscall.EADDRNOTAVAIL
	EAFNOSUPPORT    = syscall.EAFNOSUPPORT
	EAGAIN          = syscall.EAGAIN
	EBADF           = syscall.EBADF
	EBUSY           = syscall.EBUSY
	ECONNABORTED    = syscall.ECONNABORTED
	ECONNREFUSED    = syscall.ECONNREFUSED
	ECONNRESET      = syscall.ECONNRESET
	EFAULT          = syscall.EFAULT
	EHOSTUNREACH    = syscall.EHOSTUNREACH
	EINPROGRESS     = syscall.EINPROGRESS
	EINTR           = syscall.EINTR
	EINVAL          = syscall.EINVAL
	EIO             = syscall.EIO
	EMFILE          = syscall.EMFILE
	ENETRESET       = syscall.ENETRESET
	ENETUNREACH     = syscall.ENETUNREACH
	ENFILE          = syscall.ENFILE
	ENODEV          = syscall.ENODEV
	ENOENT          = syscall.ENOENT
	ENOMEM          = syscall.ENOMEM
	ENOSPC          = syscall.ENOSPC
	ENOTDIR         = syscall.ENOTDIR
	ENXIO           = syscall.ENXIO
	EOPNOTSUPP      = syscall.EOPNOTSUPP
	EPERM           = syscall.EPERM
	EPIPE           = syscall.EPIPE
	EPROTONOSUPPORT = syscall.EPROTONOSUPPORT
	ETIMEDOUT       = syscall.ETIMEDOUT
)
