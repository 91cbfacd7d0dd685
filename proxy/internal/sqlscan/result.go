// Package sqlscan finds, in the text of a query, what a transaction pooler must
// know: statements that change a session, and calls that may.
//
// It splits the text into tokens exactly as Postgres does and then looks at a
// few of them; it does not parse. It never needs to know whether a statement is
// valid, because Postgres runs the statement and its command tag confirms what
// was seen here. It errs towards reporting an effect, which costs the caller a
// question to the backend. Text may arrive in pieces of any size, and a query
// with nothing to report allocates nothing. A scan runs where other clients
// wait for it, so its work is linear in the text and in the summaries of the
// functions that the text names.
package sqlscan

import "slices"

// Effects is a set of things that a query may do to its session.
type Effects uint32

const (
	// SetsCustom changes the settings in Result.Settings, which pg_settings may not list.
	SetsCustom Effects = 1 << iota
	// SetsBuiltin changes settings that pg_settings lists.
	SetsBuiltin
	// SetsUnknown changes a custom setting whose name is computed, and so cannot be read back.
	SetsUnknown
	// Pins creates a temporary object or replication slot, a held cursor or a hidden prepared statement.
	Pins
	// Locks takes a session advisory lock.
	Locks
	// Unpins removes any of those.
	Unpins
	// Taints leaves state that can be neither seen nor moved, such as a loaded library.
	Taints
	// ListensOpaquely runs LISTEN or UNLISTEN on channels that the text does not show.
	ListensOpaquely
	// ReadsChannels calls pg_listening_channels.
	ReadsChannels
	// ReadsStatements looks at all prepared statements by their names.
	ReadsStatements
	// ReadsSequences calls currval or lastval.
	ReadsSequences
	// DrawsSequences calls nextval or setval.
	DrawsSequences
	// SetsTempBuffers fails on a backend that has ever used a temporary table.
	SetsTempBuffers
	// SetsDialect changes, if only until its transaction ends, what the literals of a text mean.
	SetsDialect
	// DefinesFunctions changes what code the name of a function or a relation runs.
	DefinesFunctions
	// Creates makes an object, which is temporary if the search_path says so.
	Creates
	// Alters changes or drops an object, for which a PL/pgSQL function may have a plan.
	Alters
	// NeedsDatabaseAlone fails while other sessions are connected to some database.
	NeedsDatabaseAlone
	// ComputesSQL runs statements that the text does not show, as EXECUTE in PL/pgSQL does.
	ComputesSQL
	// RunsUnread runs code whose source is not read, such as a function in C.
	RunsUnread
	// SetsPath changes search_path, or the role that "$user" in it stands for, if only until its transaction ends.
	SetsPath
	// SetsIdentity changes a custom setting, the role, or a setting whose name is computed, until its transaction ends.
	SetsIdentity
	// CreatesIfMissing is CREATE ... IF NOT EXISTS of an object that is not temporary.
	CreatesIfMissing
	// AsksForLock names a function that takes an advisory lock, for the session or the transaction.
	AsksForLock
)

// Writes says whether a text asks to be let write.
type Writes uint8

const (
	// WritesLater turns default_transaction_read_only off.
	WritesLater Writes = iota + 1
	// WritesNow does that for the transaction that it is in.
	WritesNow
)

// runsHidden are the effects that only running a text has, and not quoting it or making it a function's body.
const runsHidden = ComputesSQL | RunsUnread

// Has reports whether e holds any of the given effects.
func (e Effects) Has(some Effects) bool { return e&some != 0 }

// Kind is the kind of a statement that the pooler follows.
type Kind uint8

// The kinds. Commit and Rollback cover their synonyms and AND CHAIN.
const (
	Other Kind = iota
	Listen
	Unlisten
	UnlistenAll
	Commit
	Rollback
	PrepareTransaction
	Savepoint
	Release
	RollbackTo
	Set        // SET name TO value, for the session; nested in a body it is an effect
	Reset      // RESET name
	SetDefault // SET name TO DEFAULT
	ResetAll
	DiscardAll
	Prepare
	Deallocate
	DeallocateAll
	Copy
	CloseAll
	Discard // SEQUENCES or TEMP
	// These are SELECT and one call, whose result each row is.
	Lock
	Unlock
	UnlockAll
	SetConfig // of a custom setting, for the session
	// ProcessID is a query with pg_backend_pid() as a whole item of its outermost select list.
	ProcessID
	// These are SELECT and one call, whose first argument may be the process id of a client.
	CancelBackend
	TerminateBackend
	// Kinds counts them.
	Kinds
)

// Statement is one statement of a kind other than Other.
type Statement struct {
	Kind Kind
	// Name is the channel, savepoint, setting or prepared statement, folded and unquoted.
	Name string
	// Exact is false where Postgres may read the name otherwise: it is too long,
	// has Unicode escapes or is a reserved word, or the statement is malformed.
	Exact bool
	// Local marks SET LOCAL, and Chain a COMMIT AND CHAIN.
	Local, Chain bool
	// Literal is set if the text alone decides what it does: no token was cut short, and it is no SET FROM CURRENT.
	Literal bool
	// Aliased marks a call whose column has another name.
	Aliased bool
	// Index counts the statements before this one; Start and End are byte offsets of its tokens.
	Index, Start, End int
	// Via names the prepared statement in whose text this one stands, if EXECUTE runs it.
	Via string
	// AfterBegin is set if an earlier statement of the same text is BEGIN or START TRANSACTION.
	AfterBegin bool
	// Left has bit n set if column n of a ProcessID, counted from 0, is the id. Right counts from the last
	// column, for an item that follows a star. Where neither can tell the column, Left has all bits set.
	Left, Right uint64
	// Target is the literal argument of a CancelBackend or TerminateBackend.
	Target uint32
	// Parameter is the number, from 1, of the parameter that stands in the place of that literal, or else 0.
	Parameter int
}

// Call is the place of one `pg_listening_channels()` in the text.
type Call struct {
	Start, End int
	// NamesColumn is set where the function's name becomes that of a column or a table.
	NamesColumn bool
}

// Result is what a scan found.
type Result struct {
	Effects Effects
	// Count is the number of statements that are not empty.
	Count int
	// Incomplete is set if the text ends inside a string, a quoted name or a comment.
	Incomplete bool
	Statements []Statement
	// Settings names the custom settings that may change, in lower case.
	Settings []string
	// SettingParameters lists the parameters, from 1, whose values name a setting that may change.
	SettingParameters []int
	// Executes names the prepared statements that are run.
	Executes []string
	// Calls is where the query itself calls pg_listening_channels; HiddenCall is set if a body does.
	Calls      []Call
	HiddenCall bool
	// Transparent counts the first statements, of which none listens opaquely. Zero is always a safe value.
	Transparent int
	// Notifies counts NOTIFY statements and calls of pg_notify.
	Notifies int
	// Begins is set if a statement opens a transaction block.
	Begins bool
	// Waits is set if the text, or a DO block in it, calls an advisory lock function that waits.
	Waits bool
	// BeforeCreate is the last statement before the first CREATE ... IF NOT EXISTS, if Waits was set by then. Otherwise its End is 0.
	BeforeCreate struct{ Index, End int }
	// Writes is zero unless a BEGIN or a SET of the text itself asks for that.
	Writes Writes
	// Shows counts SHOW statements.
	Shows int
	// Configures counts BEGIN, START TRANSACTION, SET and RESET statements.
	Configures int

	runs []Statement // the EXECUTE statements, each of which returns the tag of what it runs
	// partialSetting is set if the text ends in the middle of a custom setting's name, as in 'SET app.' || name.
	partialSetting bool
	use            Use // of a name in Functions
	// callees are the summaries with names in them that the text uses. Only the outermost scan copies those names, and once.
	callees []*Result
	indexes indexes
}

// indexes find the items of a Result's long lists. Each is made when it is first needed.
type indexes struct {
	settings, executes map[string]bool
	callees            map[*Result]bool
}

// Plain reports whether the query can neither change its session nor end a transaction.
func (r *Result) Plain() bool {
	return r.Effects == 0 && len(r.Statements) == 0 && len(r.Executes) == 0
}

// Has reports whether it has a statement of any of these kinds.
func (r *Result) Has(kinds ...Kind) bool {
	for i := range r.Statements {
		if slices.Contains(kinds, r.Statements[i].Kind) {
			return true
		}
	}
	return false
}

// Clone returns a copy that outlives the next scan.
func (r *Result) Clone() *Result {
	clone := *r
	clone.Statements = append([]Statement(nil), r.Statements...)
	clone.Settings = append([]string(nil), r.Settings...)
	clone.SettingParameters = append([]int(nil), r.SettingParameters...)
	clone.Executes = append([]string(nil), r.Executes...)
	clone.Calls = append([]Call(nil), r.Calls...)
	clone.runs = append([]Statement(nil), r.runs...)
	clone.callees, clone.indexes = nil, indexes{}
	return &clone
}

// maxFindings bounds each list of a Result. Beyond it a query is taken to do everything.
const maxFindings = 1 << 16

// AnyCode is what code that cannot be read is taken to do, as far as a read-back can find it.
const AnyCode = SetsBuiltin | Pins | Locks | Unpins

const everything = SetsBuiltin | SetsUnknown | Pins | Locks | Unpins | Taints | ListensOpaquely | ComputesSQL

func add[T any](r *Result, list *[]T, item T) {
	if len(*list) >= maxFindings {
		r.Effects |= everything
		return
	}
	*list = append(*list, item)
}

// shortList is the length up to which a list is searched without an index.
const shortList = 8

// addOnce adds an item that the list lacks, in constant time, and reports whether it did.
func addOnce[T comparable](r *Result, list *[]T, index *map[T]bool, item T) bool {
	if *index == nil && len(*list) > shortList {
		*index = make(map[T]bool, len(*list))
		for _, known := range *list {
			(*index)[known] = true
		}
	}
	if (*index)[item] || *index == nil && slices.Contains(*list, item) {
		return false
	}
	before := len(*list)
	add(r, list, item)
	added := len(*list) > before
	if added && *index != nil {
		(*index)[item] = true
	}
	return added
}

func (r *Result) addExecuted(name string) { addOnce(r, &r.Executes, &r.indexes.executes, name) }
