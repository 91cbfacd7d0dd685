package main

import (
	"archive/tar"
	"bytes"
	"crypto/x509"
	"errors"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/validate"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func unpack(t *testing.T, archive io.Reader) (dir string) {
	t.Helper()
	dir = t.TempDir()
	files := tar.NewReader(archive)
	for header, err := files.Next(); !errors.Is(err, io.EOF); header, err = files.Next() {
		path := filepath.Join(dir, must(header, err).Name)
		if header.Typeflag == tar.TypeDir {
			err = os.MkdirAll(path, 0o755)
		} else {
			err = os.WriteFile(path, must(io.ReadAll(files)), header.FileInfo().Mode())
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

// No engine runs in a test. This unpacks the image, and runs its entry point as the Kubernetes example would.
func TestTheImageServesWithTheVariablesOfTheKubernetesExample(t *testing.T) {
	// Compressing the real binary under the race detector would take most of a minute.
	script := filepath.Join(t.TempDir(), "pgherald")
	if err := os.WriteFile(script, []byte("#!/bin/sh\nexec '"+cmdtest.Binary(t)+"' \"$@\"\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	archive := filepath.Join(t.TempDir(), "image.tar")
	if err := write(archive, "1.2.0+a", []string{"amd64=" + script, "arm64=" + script}); err != nil {
		t.Fatal(err)
	}
	top := must(layout.ImageIndexFromPath(unpack(t, bytes.NewReader(must(os.ReadFile(archive))))))
	if err := validate.Index(top); err != nil {
		t.Fatal(err)
	}
	named := must(top.IndexManifest()).Manifests[0]
	platforms := must(top.ImageIndex(named.Digest))
	manifests := must(platforms.IndexManifest()).Manifests
	if named.Annotations["org.opencontainers.image.ref.name"] != "1.2.0_a" || len(manifests) != 2 || manifests[1].Platform.String() != "linux/arm64" {
		t.Fatalf("the archive holds %+v, with %+v", named, manifests)
	}
	image := must(platforms.Image(manifests[0].Digest))
	root, config := unpack(t, mutate.Extract(image)), must(image.ConfigFile()).Config
	if !regexp.MustCompile(`^[1-9]\d*:[1-9]\d*$`).MatchString(config.User) {
		t.Errorf("the image runs as %q", config.User)
	}
	if !x509.NewCertPool().AppendCertsFromPEM(must(os.ReadFile(root + "/etc/ssl/certs/ca-certificates.crt"))) {
		t.Error("the image has no authorities")
	}

	example := string(must(os.ReadFile("../kubernetes.yaml")))
	secrets := map[string]string{"upstream": pgtest.Shared(t).DSN("postgres"), "http-password": "pw"}
	cmd := exec.Command(root+config.Entrypoint[0], config.Cmd...)
	cmd.Env = config.Env
	help, _, _ := cmdtest.Run(t, "serve", "--help")
	for _, variable := range regexp.MustCompile(`name: (PGHERALD_\w+)\s+(?:value: "(.*)"|valueFrom:\s+.*key: ([\w-]+))`).FindAllStringSubmatch(example, -1) {
		if cmd.Env = append(cmd.Env, variable[1]+"="+variable[2]+secrets[variable[3]]); !strings.Contains(help, "$"+variable[1]+")") {
			t.Errorf("%s is not a setting", variable[1])
		}
	}
	for i, variable := range cmd.Env {
		cmd.Env[i] = regexp.MustCompile(`\*:\d+$`).ReplaceAllString(variable, "127.0.0.1:0")
	}
	pgtest.Exec(t, secrets["upstream"], "CREATE USER app PASSWORD 'pw'")
	p := cmdtest.LaunchCommand(t, cmd)
	p.AwaitReady()
	probes := regexp.MustCompile(`path: (/\w+)`).FindAllStringSubmatch(example, -1)
	if len(probes) != 2 {
		t.Fatalf("the example has the probes %q", probes)
	}
	defer http.DefaultClient.CloseIdleConnections()
	for _, probe := range probes {
		pgtest.Eventually(t, probe[1]+" passes", func() bool {
			response, err := http.Get("http://" + p.HTTPAddr + probe[1])
			return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
		})
	}
	pgtest.Exec(t, "postgres://app:pw@"+p.Addr+"/postgres", "SELECT 1")
	if err := p.Stop(); err != nil {
		t.Error("the drain ended with", err)
	}
}
