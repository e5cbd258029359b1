//go:build !unix

package main

import "log"

func main() { log.Fatal("kvcache needs Linux") }
