// Linux writes pgherald's .deb and .rpm, as nfpm.yaml in the working directory describes them.
//
//	linux DIRECTORY VERSION ARCH BINARY
package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/goreleaser/nfpm/v2"
	"github.com/goreleaser/nfpm/v2/deb"
	"github.com/goreleaser/nfpm/v2/rpm"
)

func main() {
	if len(os.Args) != 5 {
		fmt.Fprintln(os.Stderr, "usage: linux DIRECTORY VERSION ARCH BINARY")
		os.Exit(2)
	}
	if err := writeAll(os.Args[1], os.Args[2], os.Args[3], os.Args[4]); err != nil {
		fmt.Fprintln(os.Stderr, "linux:", err)
		os.Exit(1)
	}
}

func writeAll(dir, version, arch, binary string) error {
	// To dpkg and rpm, only a tilde sorts a pre-release before its release.
	variables := map[string]string{"VERSION": strings.ReplaceAll(version, "-", "~"), "ARCH": arch, "BINARY": binary}
	config, err := nfpm.ParseFileWithEnvMapping("nfpm.yaml", func(name string) string { return variables[name] })
	if err != nil {
		return err
	}
	return errors.Join(write(dir, config, "deb", deb.Default), write(dir, config, "rpm", rpm.DefaultRPM))
}

func write(dir string, config nfpm.Config, format string, packager nfpm.Packager) error {
	info, err := config.Get(format)
	if err != nil {
		return err
	}
	info = nfpm.WithDefaults(info)
	file, err := os.Create(filepath.Join(dir, packager.ConventionalFileName(info)))
	if err != nil {
		return err
	}
	return errors.Join(packager.Package(info, file), file.Close())
}
