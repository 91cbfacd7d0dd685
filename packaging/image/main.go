// Image writes pgherald's container image as an OCI archive. It needs neither an engine nor a registry.
//
//	image ARCHIVE VERSION ARCH=BINARY...
package main

import (
	"archive/tar"
	"bytes"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/crypto/x509roots/fallback/bundle"
)

// account is a number, since only then can Kubernetes see that it is not root.
const account = "65532"

func main() {
	if len(os.Args) < 4 {
		fmt.Fprintln(os.Stderr, "usage: image ARCHIVE VERSION ARCH=BINARY...")
		os.Exit(2)
	}
	if err := write(os.Args[1], os.Args[2], os.Args[3:]); err != nil {
		fmt.Fprintln(os.Stderr, "image:", err)
		os.Exit(1)
	}
}

func write(archive, version string, binaries []string) error {
	var platforms v1.ImageIndex = empty.Index
	for _, argument := range binaries {
		arch, binary, _ := strings.Cut(argument, "=")
		image, err := build(arch, binary, version)
		if err != nil {
			return fmt.Errorf("%s: %w", argument, err)
		}
		platforms = mutate.AppendManifests(platforms, mutate.IndexAddendum{
			Add: image, Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: arch}},
		})
	}
	dir, err := os.MkdirTemp("", "pgherald-image")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	tag := strings.ReplaceAll(version, "+", "_") // a tag has no room for a plus
	names := map[string]string{"org.opencontainers.image.ref.name": tag, "io.containerd.image.name": "localhost/pgherald:" + tag}
	if _, err := layout.Write(dir, mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: platforms, Descriptor: v1.Descriptor{Annotations: names}})); err != nil {
		return err
	}
	out, err := os.Create(archive)
	if err != nil {
		return err
	}
	packer := tar.NewWriter(out)
	return errors.Join(packer.AddFS(os.DirFS(dir)), packer.Close(), out.Close())
}

func build(arch, binary, version string) (v1.Image, error) {
	files, err := fileSystem(binary)
	if err != nil {
		return nil, err
	}
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files)), nil },
		tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	image, err := mutate.ConfigFile(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON), &v1.ConfigFile{
		OS: "linux", Architecture: arch, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{
			User:         account + ":" + account,
			Entrypoint:   []string{"/usr/bin/pgherald"},
			Cmd:          []string{"serve"},
			Env:          []string{"PATH=/usr/bin", "PGHERALD_LISTEN=*:6432"},
			ExposedPorts: map[string]struct{}{"6432/tcp": {}},
			Labels:       map[string]string{"org.opencontainers.image.title": "pgherald", "org.opencontainers.image.version": version},
		},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(image, layer)
}

func fileSystem(binary string) ([]byte, error) {
	program, err := os.ReadFile(binary)
	if err != nil {
		return nil, err
	}
	var files bytes.Buffer
	packer := tar.NewWriter(&files)
	for _, file := range []struct {
		name    string // of a directory, if it ends in a slash
		mode    int64
		content []byte
	}{
		{"etc/", 0o755, nil},
		{"etc/passwd", 0o644, []byte("pgherald:x:" + account + ":" + account + "::/nonexistent:/sbin/nologin\n")},
		{"etc/group", 0o644, []byte("pgherald:x:" + account + ":\n")},
		{"etc/ssl/", 0o755, nil},
		{"etc/ssl/certs/", 0o755, nil},
		{"etc/ssl/certs/ca-certificates.crt", 0o644, authorities()},
		{"tmp/", 0o1777, nil},
		{"usr/", 0o755, nil},
		{"usr/bin/", 0o755, nil},
		{"usr/bin/pgherald", 0o755, program},
	} {
		if err := packer.WriteHeader(&tar.Header{Name: file.name, Mode: file.mode, Size: int64(len(file.content))}); err != nil {
			return nil, err
		}
		if _, err := packer.Write(file.content); err != nil {
			return nil, err
		}
	}
	err = packer.Close()
	return files.Bytes(), err
}

// authorities are Mozilla's. The building machine's own might include private ones.
func authorities() (text []byte) {
	for root := range bundle.Roots() {
		if root.Constraint == nil { // PEM cannot say that one is trusted only in part
			text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: root.Certificate})...)
		}
	}
	return text
}
