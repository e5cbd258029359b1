package cmtest

import (
	"fmt"
	"os"
	"os/exec"
	"path"
	"strings"
)

// BuildProgram builds a main package of this module, such as
// "cmd/scm-pingpong", as a static binary, and returns its path. Call it from
// TestMain before rxe.Main: the host builds, and a guest or a role process
// finds the result through the environment. It exits if the build fails.
func BuildProgram(dir string) string {
	name := path.Base(dir)
	variable := "PURERDMA_BUILT_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
	if program := os.Getenv(variable); program != "" {
		return program
	}
	// rxe.Main never returns, but go test removes the test binary's directory.
	test, err := os.Executable()
	program := test + "." + name
	if err == nil {
		build := exec.Command("go", "build", "-buildvcs=false", "-o", program, "github.com/purerdma/purerdma/"+dir)
		build.Env, build.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
		err = build.Run()
	}
	if err == nil {
		err = os.Setenv(variable, program)
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "build %s: %v\n", dir, err)
		os.Exit(1)
	}
	return program
}
