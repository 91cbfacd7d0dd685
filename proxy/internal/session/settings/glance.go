package settings

import (
	"slices"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
)

// A glance reads the settings whose names are known, without the millisecond that a scan of pg_settings takes.
// Only if a built-in one is not as expected does the scan follow.
type glance struct {
	defaultPath string
	custom      []string // beyond the client's own
}

// MayChangeKnown records computed SQL, which may have set anything. The backend has that search_path by default.
func (c *Client) MayChangeKnown(defaultPath string, custom []string) {
	c.glance = &glance{defaultPath, custom}
}

func glanceAt(names []string) []string {
	return []string{"SELECT 'g'," + pgtext.Hex("n") + "," + pgtext.Hex("v") + " FROM pg_catalog.unnest(" + pgtext.Array(names) +
		") n, pg_catalog.current_setting(n,true) v WHERE v IS NOT NULL"}
}

func (c *Client) glanceAtPrivileges() []string {
	if c.glance == nil || c.mustScan {
		return nil
	}
	return glanceAt([]string{Role, Authorization})
}

func (c *Client) glanceAtOthers() []string {
	if c.glance == nil {
		return nil
	}
	names := slices.DeleteFunc(slices.Clone(c.glance.custom), func(name string) bool { return c.current.Has(name) || c.find(name) >= 0 })
	if c.mustScan {
		return glanceAt(names)
	}
	overridden := timeouts(c.settled)
	for name := range c.outcome().All() {
		if !isCustom(name) && !isPrivilege(name) && name != searchPath && !slices.Contains(overridden, name) {
			names = append(names, name)
		}
	}
	return glanceAt(append(names, searchPath))
}

// adoptGlance takes the value of a custom setting, and reports whether that of another is a surprise.
func (c *Client) adoptGlance(values map[string]string, name, value string) (surprised bool) {
	if isCustom(name) {
		if value != "" {
			values[name] = value
		}
		return false
	}
	expected, isSet := values[name]
	if !isSet && c.glance != nil {
		expected = map[string]string{Role: "none", Authorization: c.user, searchPath: c.glance.defaultPath}[name]
	}
	return value != expected
}
