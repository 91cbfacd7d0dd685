package throwaway

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
)

// Build compiles this tree's pgherald into dir, and returns the binary's path. The working directory must be bench.
func Build(ctx context.Context, dir string) (string, error) {
	binary := filepath.Join(dir, "pgherald")
	output, err := exec.CommandContext(ctx, "go", "build", "-C", "..", "-o", binary, "./cmd/pgherald").CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("go build: %w\n%s", err, output)
	}
	return binary, nil
}
