// Package sys makes every system call of the library, and is the only package
// with files for systems other than Linux. There each call fails with
// [ErrUnsupported], so that the packages above compile everywhere unchanged.
package sys
