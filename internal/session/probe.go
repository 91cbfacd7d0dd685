package session

import (
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/session/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// pins is a set of reasons why a session keeps its backend.
type pins uint8

const (
	pinnedByTemp pins = 1 << iota
	pinnedByLock
	pinnedByCursor
	pinnedByStatement
	pinnedBySetting
	pinnedByTaint
	pinnedByDoubt

	probedPins = pinnedByTemp | pinnedByLock | pinnedByCursor | pinnedByStatement
)

var pinNames = []string{"temporary object", "advisory lock", "cursor WITH HOLD", "prepared statement",
	"setting that cannot be read back", "state that cannot be read", "state that could not be read"}

// Pinned says why the session keeps its backend between transactions, if it does.
func (s *Session) Pinned() string {
	if s.backend == nil {
		return ""
	}
	if s.config.KeepBackend {
		return "session mode"
	}
	held := s.pins
	if s.residents > 0 || s.holdsUnnamed() {
		held |= pinnedByStatement
	}
	if held == 0 {
		return ""
	}
	var reasons []string
	for i, name := range pinNames {
		if held&(1<<i) != 0 {
			reasons = append(reasons, name)
		}
	}
	return strings.Join(reasons, ", ")
}

// probe is one round trip that reads back what a transaction may have changed.
// Each row is a letter for its kind, and its values.
type probe struct {
	allSettings bool     // pg_settings costs far more than the rest
	custom      []string // settings to read by name
	pins        bool
	channels    bool
}

// readState is the step after which the session knows what its transaction left behind.
func (s *Session) readState() bool {
	b := s.backend
	if b.known != nil && !b.known.equal(b.parameters) {
		s.effects |= sqlscan.SetsBuiltin
	}
	if path, _ := s.settings.get("search_path"); s.busy && !s.probed && strings.HasPrefix(strings.TrimLeft(path, `" `), "pg_temp") {
		s.effects |= sqlscan.Pins
	}
	if s.probed || s.effects == 0 && !s.mustReadChannels() {
		return true
	}
	p := s.planProbe()
	if !p.allSettings && len(p.custom) == 0 && !p.pins && !p.channels {
		s.probeDone()
		return true
	}
	s.ask(p.statements(), func(rows [][]string, err error) {
		if s.probed = true; err == nil && len(rows) == 0 {
			err = errors.New("the answer was empty")
		}
		switch {
		case err == nil:
			s.applyProbe(&p, rows)
			s.probeDone()
		case p.channels || s.phase == starting:
			s.disconnect(StateLost, wire.Errorf("08006", "the session's state could not be read: %s", messageOf(err)))
		default:
			s.pins |= pinnedByDoubt // the effects stay, so the next transaction tries again
		}
	})
	return false
}

func (s *Session) planProbe() probe {
	effects, reset := s.effects, s.effects.Has(sqlscan.Resets) && !s.settings.equal(s.startup)
	p := probe{
		// After an error or a RESET, a name may be that of an extension's setting that was never set.
		allSettings: effects.Has(sqlscan.SetsBuiltin) || reset || effects.Has(sqlscan.SetsCustom) && (s.erred || effects.Has(sqlscan.Resets)),
		custom:      s.customNames,
		pins:        effects.Has(sqlscan.Pins|sqlscan.ReadsStatements) || effects.Has(sqlscan.Unpins) && s.pins&probedPins != 0,
		channels:    s.mustReadChannels(),
	}
	if p.allSettings {
		for _, setting := range s.settings.all() {
			if strings.Contains(setting.Name, ".") && !slices.Contains(s.customNames, setting.Name) {
				p.custom = append(p.custom, setting.Name)
			}
		}
	}
	return p
}

func (s *Session) probeDone() {
	if s.resetAll {
		s.pins &^= pinnedBySetting
	} else if s.effects.Has(sqlscan.SetsUnknown) {
		s.pins |= pinnedBySetting
	}
	if s.effects.Has(sqlscan.Taints) {
		s.pins |= pinnedByTaint
	}
	if s.effects.Has(sqlscan.DefinesFunctions) {
		s.host.Announce(FunctionsChanged)
	}
	s.pins &^= pinnedByDoubt
	s.effects, s.customNames, s.resetAll, s.backend.known = 0, nil, false, s.backend.parameters
}

// is compares in a way that the client's search_path cannot change.
const is = " OPERATOR(pg_catalog.=) "

func (p *probe) statements() []string {
	statements := slices.Concat([]string{"SHOW statement_timeout"}, unhindered)
	names := make([]string, len(p.custom))
	for i, name := range p.custom {
		names[i] = textValue(name)
	}
	list := "ARRAY[" + strings.Join(names, ",") + "]::pg_catalog.text[]"
	if p.allSettings {
		// A role that the client has taken may be unable to see what was set before.
		statements = append(statements,
			"SELECT 'r',"+hexOf("pg_catalog.current_setting('role')")+","+hexOf("session_user::pg_catalog.text")+",pg_catalog.current_setting('is_superuser')",
			"SET LOCAL SESSION AUTHORIZATION DEFAULT", "SET LOCAL ROLE NONE", "SELECT 'u',pg_catalog.current_setting('is_superuser')")
	}
	if len(names) > 0 {
		statements = append(statements, "SELECT 'c',"+hexOf("n")+","+hexOf("v")+" FROM pg_catalog.unnest("+list+
			") n, pg_catalog.current_setting(n,true) v WHERE v IS NOT NULL")
	}
	if p.allSettings {
		statements = append(statements, "SELECT CASE WHEN source"+is+"'session' THEN 's' ELSE 'd' END,"+hexOf("name")+","+hexOf("setting")+
			",reset_val FROM pg_catalog.pg_show_all_settings() WHERE source"+is+"'session' OR name"+is+"ANY("+list+")")
	}
	if p.pins {
		statements = append(statements, "SELECT 'p',"+
			"EXISTS (SELECT FROM pg_catalog.pg_depend WHERE refclassid"+is+"'pg_catalog.pg_namespace'::pg_catalog.regclass::pg_catalog.oid AND refobjid"+is+"t),"+
			"EXISTS (SELECT FROM pg_catalog.pg_lock_status() WHERE locktype"+is+"'advisory' AND pid"+is+"pg_catalog.pg_backend_pid()),"+
			"EXISTS (SELECT FROM pg_catalog.pg_cursor() WHERE is_holdable),t FROM pg_catalog.pg_my_temp_schema() t",
			"SELECT 'n',"+hexOf("name")+",from_sql FROM pg_catalog.pg_prepared_statement() WHERE NOT pg_catalog.starts_with(name,'"+hiddenPrefix+"')")
	}
	if p.channels {
		statements = append(statements, "SELECT 'l',"+hexOf("c")+" FROM pg_catalog.pg_listening_channels() c")
	}
	return statements
}

func (s *Session) applyProbe(p *probe, rows [][]string) {
	values := s.settings.values()
	if p.allSettings {
		clear(values)
	}
	var channels []string
	var superuser string
	statements := map[string]bool{} // whether PREPARE made it
	for _, row := range rows[1:] {
		switch row[0] {
		case "c":
			values[fromHex(row[1])] = fromHex(row[2])
		case "d":
			delete(values, sqlscan.Fold(fromHex(row[1])))
		case "s":
			s.readSetting(values, row, rows[0][0])
		case "r":
			if name := fromHex(row[1]); name != "none" || s.startup.has(role) {
				values[role] = name
			}
			if name := fromHex(row[2]); name != s.config.User {
				values[authorization] = name
			}
			superuser = row[3]
		case "u":
			if superuser == "on" && row[1] == "off" && s.phase != starting {
				s.effects |= sqlscan.SetsUnknown // what it sets as a superuser, its own role can neither read nor replay
			}
		case "p":
			s.pins &^= probedPins
			s.backend.usedTemp = row[4] != "0"
			for i, pin := range []pins{pinnedByTemp, pinnedByLock, pinnedByCursor} {
				if row[1+i] == "t" {
					s.pins |= pin
				}
			}
		case "n":
			statements[fromHex(row[1])] = row[2] == "t"
		case "l":
			channels = append(channels, fromHex(row[1]))
		}
	}
	if p.allSettings || len(p.custom) > 0 {
		s.adoptSettings(values)
	}
	if p.pins {
		s.adoptStatements(statements)
	}
	if p.channels {
		s.adoptChannels(channels)
	}
}

func (s *Session) readSetting(values map[string]string, row []string, shownTimeout string) {
	switch name := sqlscan.Fold(fromHex(row[1])); name {
	case "transaction_isolation", "transaction_read_only", "transaction_deferrable":
	case timeout:
		// The probe has overridden it, so what counts is whether it differs from the default.
		if value := milliseconds(shownTimeout); value != row[3] || s.startup.has(timeout) {
			values[name] = value
		}
	default:
		values[name] = fromHex(row[2])
	}
}

func milliseconds(shown string) string {
	digits := strings.TrimRight(shown, "abcdefghijklmnopqrstuvwxyz")
	count, _ := strconv.ParseInt(digits, 10, 64) // Postgres printed it
	units := map[string]time.Duration{"s": time.Second, "min": time.Minute, "h": time.Hour, "d": 24 * time.Hour}
	return strconv.FormatInt(count*max(1, units[shown[len(digits):]].Milliseconds()), 10)
}

// adoptSettings takes the backend's settings, and wants back any of the start-up packet that a hidden RESET dropped.
func (s *Session) adoptSettings(values map[string]string) {
	before, _ := s.settings.get(onLoss)
	s.backend.settings = pairsOf(values)
	wanted := s.startup.values()
	maps.Copy(wanted, values)
	if s.settings = pairsOf(wanted); len(wanted) > 2*maxCustomSettings {
		s.disconnect(StateLost, wire.Errorf("54000", "too many settings: a client may have %d", 2*maxCustomSettings))
	} else if err := checkOnLoss(s.settings); err != nil && wanted[onLoss] != before && s.phase != starting {
		s.sendError("WARNING", err)
	}
}

// adoptStatements learns of PREPARE and DEALLOCATE that the scanner could not follow.
func (s *Session) adoptStatements(onBackend map[string]bool) {
	b := s.backend
	s.hiddenStatements = nil
	for name, fromSQL := range onBackend {
		if fromSQL && b.named[name] == nil {
			s.pins |= pinnedByStatement
			s.hiddenStatements = append(s.hiddenStatements, name)
		}
	}
	for name := range b.named {
		if _, exists := onBackend[name]; !exists && s.readsAsWritten([]byte(name)) {
			s.dropStatement(name)
		}
	}
}

// messageOf returns an error's text without the severity and code that PgError adds.
func messageOf(err error) string {
	var coded *pgconn.PgError
	if errors.As(err, &coded) {
		return coded.Message
	}
	return err.Error()
}
