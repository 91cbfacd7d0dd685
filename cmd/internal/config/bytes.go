package config

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

// Bytes is a size, written as a number of bytes or with a unit. As in
// postgresql.conf, kB, MB and GB are powers of 1024, like KiB, MiB and GiB.
type Bytes int64

var unitShifts = map[string]int{"": 0, "b": 0, "kb": 10, "kib": 10, "mb": 20, "mib": 20, "gb": 30, "gib": 30}

// UnmarshalText reads a size such as 8MiB.
func (b *Bytes) UnmarshalText(text []byte) error {
	unit := strings.TrimLeft(string(text), "0123456789")
	n, err := strconv.ParseInt(strings.TrimSuffix(string(text), unit), 10, 64)
	shift, known := unitShifts[strings.ToLower(strings.TrimSpace(unit))]
	if err != nil || !known || n > math.MaxInt64>>shift {
		return fmt.Errorf(`%q is not a size such as "64KiB" or "8MiB"`, text)
	}
	*b = Bytes(n << shift)
	return nil
}

// String uses the largest unit that loses nothing.
func (b Bytes) String() string {
	unit := "B"
	for _, larger := range []string{"KiB", "MiB", "GiB"} {
		if b == 0 || b%1024 != 0 {
			break
		}
		b, unit = b/1024, larger
	}
	return strconv.FormatInt(int64(b), 10) + unit
}
