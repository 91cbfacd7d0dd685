package localpg

import "syscall"

// dieWithParent keeps a killed test or `dev` from leaving a server behind.
func dieWithParent(attr *syscall.SysProcAttr) { attr.Pdeathsig = syscall.SIGQUIT }
