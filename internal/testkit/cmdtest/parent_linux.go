package cmdtest

import "syscall"

// dieWithParent keeps a test that timed out from leaving a process behind.
func dieWithParent() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }
