// Connectx runs a program on a software model of a ConnectX (mlx5) device.
//
//	connectx run [flags] PROGRAM [ARGUMENT...]
//
// docs/model.md describes the model.
package main

import (
	"flag"
	"fmt"
	"os"

	"github.com/purerdma/purerdma/test/internal/connectx"
)

func main() {
	var config connectx.Config
	flags := flag.NewFlagSet("connectx run", flag.ExitOnError)
	flags.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: connectx run [flags] PROGRAM [ARGUMENT...]")
		flags.PrintDefaults()
	}
	config.Flags(flags)
	if len(os.Args) > 1 && os.Args[1] == "run" {
		_ = flags.Parse(os.Args[2:]) // exits on an error
	}
	if flags.NArg() == 0 {
		flags.Usage()
		os.Exit(2)
	}
	os.Exit(connectx.Run(config, flags.Args()))
}
