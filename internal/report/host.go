package report

import "time"

// The roles of a Host. One is unknown if it cannot be reached, or if no database reads from standbys.
const (
	PrimaryRole = "primary"
	StandbyRole = "standby"
	UnknownRole = "unknown"
)

// LagFault is the Fault of a standby for which readers have waited in vain.
const LagFault = "it lags"

// Host is one of the servers that a cluster's upstream names.
type Host struct {
	Address, Role string
	// Lag is for how long the primary has had commits that it lacks.
	Lag      time.Duration
	LagKnown bool
	// Fault says why it is passed over, or cannot be reached.
	Fault string
}
