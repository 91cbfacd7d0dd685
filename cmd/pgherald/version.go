package main

import (
	"fmt"
	"runtime/debug"
)

// release is set by the linker for packages; other builds have the module's version.
var release string

type versionCommand struct{}

func (versionCommand) Run() error {
	_, err := fmt.Println("pgherald", version())
	return err
}

func version() string {
	if release != "" {
		return release
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
