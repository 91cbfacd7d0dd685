// Package poolconfig declares the settings of a pool.
//
// A field of Settings is a flag, a variable, a top-level key, a key of
// [databases.NAME] and [roles.NAME], and a field of the proxy's Go API. Its tags
// give its name, default and valid values to all of them.
//
// Settings come in layers: a role's, over a database's, over the server's, over
// the defaults. A zero field takes the value of the layer below, so the 0 that a
// user writes is stored as None. InForce gives the numbers that a pool works with.
package poolconfig

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/alecthomas/kong"
)

// Settings govern the backends of one (database, role). The tag only names the one kind of table that may override a field.
type Settings struct {
	Mode      string `name:"pool-mode" group:"Pools" reload:"" default:"transaction" enum:"transaction,session" help:"How long a client keeps a backend: ${enum}."`
	Isolation string `name:"isolation" group:"Pools" reload:"" default:"strict" enum:"strict,standard" help:"Whether a backend is scrubbed whenever it changes client, or only after code that may be harmful: ${enum}."`

	Size        int `name:"pool-size" group:"Pools" reload:"" default:"20" min:"1" help:"The most backends of one database and role."`
	MinSize     int `name:"min-pool-size" group:"Pools" reload:"" default:"0" min:"0" help:"The backends kept open in a pool that has clients."`
	ReserveSize int `name:"reserve-pool-size" group:"Pools" reload:"" default:"0" min:"0" help:"The backends that a pool may add when a client has waited for --reserve-pool-timeout."`

	ReserveTimeout           time.Duration `name:"reserve-pool-timeout" group:"Pools" reload:"" default:"5s" min:"0" help:"How long a client waits before the reserve is used. 0 is never."`
	WaitTimeout              time.Duration `name:"query-wait-timeout" group:"Pools" reload:"" default:"30s" min:"0" help:"How long a client waits for a backend. 0 is no limit."`
	IdleTimeout              time.Duration `name:"server-idle-timeout" group:"Pools" reload:"" default:"5m" min:"0" help:"Close a backend that was unused for so long. 0 is never."`
	Lifetime                 time.Duration `name:"server-lifetime" group:"Pools" reload:"" default:"1h" min:"0" help:"Close a backend of this age when it is next idle. 0 is never."`
	IdleInTransactionTimeout time.Duration `name:"idle-transaction-timeout" group:"Pools" reload:"" default:"0" min:"0" help:"Close a client that is idle in a transaction for so long. 0 is never."`

	MaxRoleBackends     int `name:"max-user-connections" only:"roles" group:"Pools" reload:"" default:"0" min:"0" help:"The most pooled backends of one role. 0 is no limit."`
	MaxDatabaseBackends int `name:"max-db-connections" only:"databases" group:"Pools" reload:"" default:"0" min:"0" help:"The most pooled backends of one database. 0 is no limit."`
	MaxRoleClients      int `name:"max-user-client-connections" only:"roles" group:"Limits" reload:"" default:"0" min:"0" help:"The most client connections of one role. 0 is no limit."`
	MaxDatabaseClients  int `name:"max-db-client-connections" only:"databases" group:"Limits" reload:"" default:"0" min:"0" help:"The most client connections to one database. 0 is no limit."`
}

// None is the value of a number or a timeout that is set to 0: no limit, never, or no backends.
const None = -1

// Forever stands for a timeout that never ends, where a timer needs a number.
const Forever = 100 * 365 * 24 * time.Hour

// The kinds of table that override settings.
const (
	Databases = "databases"
	Roles     = "roles"
)

var fields = reflect.VisibleFields(reflect.TypeFor[Settings]())

// Defaults returns the lowest layer.
var Defaults = sync.OnceValue(func() (defaults Settings) {
	if err := kong.ApplyDefaults(&defaults); err != nil {
		panic(err) // a tag is wrong
	}
	return defaults
})

// Keys returns the fields that a kind of table may override, by their keys.
func Keys(table string) map[string]reflect.StructField {
	keys := map[string]reflect.StructField{}
	for _, field := range fields {
		if cmp.Or(field.Tag.Get("only"), table) == table {
			keys[keyOf(field)] = field
		}
	}
	return keys
}

func keyOf(field reflect.StructField) string {
	return strings.ReplaceAll(field.Tag.Get("name"), "-", "_")
}

// Check refuses what the flags would refuse. A zero field is valid.
func (s Settings) Check() error {
	for i, field := range fields {
		value := reflect.ValueOf(s).Field(i)
		choices := strings.Split(field.Tag.Get("enum"), ",")
		switch {
		case value.IsZero():
		case value.CanInt():
			isNone := value.Int() == None && field.Tag.Get("min") == "0"
			if value.Int() < 0 && !isNone {
				return fmt.Errorf("%s is negative", keyOf(field))
			}
		case !slices.Contains(choices, value.String()):
			return fmt.Errorf("%s %q is not one of %s", keyOf(field), value, strings.Join(choices, ", "))
		}
	}
	return nil
}

// Over fills the zero fields from base.
func (s Settings) Over(base Settings) Settings {
	own, below := reflect.ValueOf(&s).Elem(), reflect.ValueOf(&base).Elem()
	for i := range fields {
		if own.Field(i).IsZero() {
			own.Field(i).Set(below.Field(i))
		}
	}
	return s
}

// In keeps the fields that a kind of table may override.
func (s Settings) In(table string) Settings {
	for i, field := range fields {
		if cmp.Or(field.Tag.Get("only"), table) != table {
			reflect.ValueOf(&s).Elem().Field(i).SetZero()
		}
	}
	return s
}

// FromFlags makes a layer of settings in which every field was given, so that each 0 is meant.
func FromFlags(given Settings) Settings { return given.replace(0, None) }

// InForce ends the layers. A limit of 0 is then none, and the pool's four timeouts are never 0.
func (s Settings) InForce() Settings {
	s = s.replace(None, 0)
	s.MinSize = min(s.MinSize, s.Size)
	for _, timeout := range []*time.Duration{&s.ReserveTimeout, &s.WaitTimeout, &s.IdleTimeout, &s.Lifetime} {
		*timeout = cmp.Or(*timeout, Forever)
	}
	return s
}

func (s Settings) replace(old, with int64) Settings {
	for i := range fields {
		if value := reflect.ValueOf(&s).Elem().Field(i); value.CanInt() && value.Int() == old {
			value.SetInt(with)
		}
	}
	return s
}
