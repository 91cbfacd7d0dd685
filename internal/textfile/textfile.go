// Package textfile reads files and standard input, however an editor or a shell saved the text.
package textfile

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Decode follows a byte order mark, and leaves it out. Everything else passes unchanged.
func Decode(saved io.Reader) io.Reader {
	return transform.NewReader(saved, unicode.BOMOverride(transform.Nop))
}

// Lines returns the lines of the file at path.
func Lines(path string) ([]string, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	lines, err := Split(content)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return lines, nil
}

// Split follows a byte order mark, and takes every kind of line ending.
func Split(content []byte) ([]string, error) {
	content, err := io.ReadAll(Decode(bytes.NewReader(content)))
	if err != nil {
		return nil, fmt.Errorf("decode the text: %w", err)
	}
	return strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(content)), "\n"), nil
}
