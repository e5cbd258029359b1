//go:build !linux

package main

import (
	"errors"
	"io/fs"
)

func memlockLimit() (bytes int64, exempt bool, err error) { return 0, false, errors.ErrUnsupported }

func ownerOf(fs.FileInfo) string { return "" }
