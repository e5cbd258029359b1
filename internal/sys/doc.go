// Package sys makes every system call of the library, and is the only package
// with a file for systems other than Linux. There each call fails with
// [ErrUnsupported], so that the packages above compile everywhere unchanged.
package sys
