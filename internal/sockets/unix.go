package sockets

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
)

// ListenUnix listens where libpq looks for the server of this directory and
// port. As with Postgres, every account may connect that can enter the directory.
// It replaces a socket that a crash has left and, if shared, that of a running process.
func ListenUnix(dir string, port int, shared bool) (*Listener, error) {
	path := filepath.Join(dir, ".s.PGSQL."+strconv.Itoa(port))
	if limit := len(syscall.RawSockaddrUnix{}.Path) - 1; len(path) > limit {
		return nil, fmt.Errorf("the socket's path %s is longer than the system's limit of %d bytes", path, limit)
	}
	inUse, err := clearStale(path)
	if err != nil {
		return nil, err
	}
	bound := path
	if inUse {
		if !shared {
			return nil, fmt.Errorf("another server listens on %s", path)
		}
		// Renaming over the predecessor's socket leaves no moment without one.
		bound = filepath.Join(dir, ".s."+strconv.Itoa(os.Getpid()))
	}
	socket, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: bound})
	if err != nil {
		return nil, err
	}
	ours, err := os.Lstat(bound)
	if err = errors.Join(err, os.Chmod(bound, 0o777)); err == nil && bound != path {
		err = os.Rename(bound, path)
	}
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	socket.SetUnlinkOnClose(false)
	return newListener(socket, &net.UnixAddr{Net: "unix", Name: path}, func() error {
		if present, err := os.Lstat(path); err != nil || !os.SameFile(present, ours) {
			return socket.Close() // a successor has the path
		}
		return errors.Join(os.Remove(path), socket.Close())
	}), nil
}

func clearStale(path string) (inUse bool, err error) {
	switch present, err := os.Lstat(path); {
	case errors.Is(err, fs.ErrNotExist):
		return false, nil
	case err != nil:
		return false, err
	case present.Mode().Type() != fs.ModeSocket:
		return false, fmt.Errorf("%s exists and is not a socket", path)
	}
	conn, err := net.Dial("unix", path)
	switch {
	case err == nil:
		return true, conn.Close()
	case errors.Is(err, syscall.ECONNREFUSED):
		return false, os.Remove(path)
	}
	return true, nil // its queue is full, or it is another account's
}
