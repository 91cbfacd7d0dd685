package channels

import "github.com/pgherald/pgherald/wire"

// piece is how much is taken from the feed at a time. What the socket refuses stays in the feed, where it is shared and counted.
const piece = 64 << 10

// senderSize is the size of the process id that starts a NotificationResponse.
const senderSize = 4

// Feed is a client's queue of notifications, which are in the server's encoding.
type Feed interface {
	// Listen adds channels, if any, and is a barrier. Inbox.Passed must follow, at its place in the stream.
	Listen(channels []string)
	// Unlisten also drops what is queued for the channels.
	Unlisten(channels []string)
	// SetOwn replaces the sender backend by client in notifications that are queued from now on.
	SetOwn(backend, client uint32)
	// Read appends whole messages, up to limit bytes but at least one, and stops at a loss.
	Read(dst []byte, limit int) (out []byte, loss error)
	// Loss returns a loss that Read has yet to reach.
	Loss() error
	// Lag returns the number of bytes queued.
	Lag() int
	// SetStall says why the queue is not being read.
	SetStall(Stall)
	Close()
}

// Stall is why a client is not being sent its notifications.
type Stall uint8

// The stalls. A client that only the proxy keeps waiting counts as Flowing.
const (
	Flowing Stall = iota
	SocketFull
	Busy
)

// Inbox is a client's side of its feed. It exists while the client listens, or is about to.
type Inbox struct {
	Feed

	joining []string // the channels that the feed has been asked for
	refusal error    // why it refused the last ones
	// current is set if a barrier has passed since Postgres or the client last got a message.
	current bool
	// due is how many bytes of the feed precede the client's next reply.
	due int
	// held precedes the feed, and heldLoss follows it. Only a handover leaves them.
	held     []byte
	heldLoss error
	stall    Stall
	// progressed is set if notifications were taken since the feed was last told of a stall.
	progressed bool
}

// Join asks the feed for channels, or for a mere barrier.
func (in *Inbox) Join(names []string) {
	in.joining, in.refusal = names, nil
	in.Listen(names)
}

// Passed ends a Join, and returns the channels that it has added. All that the feed has now is due.
func (in *Inbox) Passed(err error) (joined []string) {
	if err == nil {
		joined = in.joining
	} else if len(in.joining) > 0 {
		in.refusal = err // a mere barrier fails only with a loss, which the feed reports
	}
	in.joining, in.current, in.due = nil, true, in.Lag()
	return joined
}

// Postpone makes nothing of the feed due before the next barrier.
func (in *Inbox) Postpone() { in.due = 0 }

// TakeRefusal returns, once, why the feed refused the last channels.
func (in *Inbox) TakeRefusal() (err error) {
	if in != nil {
		err, in.refusal = in.refusal, nil
	}
	return err
}

// NeedsBarrier reports whether the feed may lack something that is committed.
func (in *Inbox) NeedsBarrier() bool { return in != nil && !in.current }

// Outdate records that Postgres or the client has got a message.
func (in *Inbox) Outdate() {
	if in != nil {
		in.current = false
	}
}

// Leave takes channels from the feed.
func (in *Inbox) Leave(names []string) {
	if in != nil && len(names) > 0 {
		in.Unlisten(names)
	}
}

// Due reports whether something must precede the client's next reply.
func (in *Inbox) Due() bool { return in != nil && (in.due > 0 || in.held != nil || in.heldLoss != nil) }

// Take appends the next piece of what is due, or of all there is, in the client's encoding. The losses
// belong behind it. If the first loss will close the client, nothing that came after it is appended.
func (in *Inbox) Take(dst []byte, all bool, encodings Encodings, closesOnLoss bool) (out []byte, losses [2]error, took bool) {
	if in.held != nil || in.heldLoss != nil {
		out, losses[0] = append(dst, in.held...), in.heldLoss
		in.held, in.heldLoss, in.progressed = nil, nil, true
		return out, losses, true
	}
	limit := piece
	if !all {
		limit = min(piece, in.due)
	}
	out, losses[1] = in.Read(dst, limit)
	if len(out) == len(dst) && losses[1] == nil {
		in.due = 0
		return out, losses, false
	}
	in.due, in.progressed = in.due-(len(out)-len(dst)), true
	out, losses[0] = encodings.translate(out, len(dst), closesOnLoss)
	return out, losses, true
}

// Stalled tells the feed why it is not being read, and of progress that a full socket has made.
func (in *Inbox) Stalled(stall Stall) {
	if stall != in.stall || stall == SocketFull && in.progressed {
		in.SetStall(stall)
	}
	in.stall, in.progressed = stall, false
}

func split(data []byte) (frames [][]byte) {
	for len(data) > 0 {
		_, size := wire.Header(data)
		frames, data = append(frames, data[:size]), data[size:]
	}
	return frames
}

func channelOf(frame []byte) string {
	name, _, _ := wire.CutString(frame[wire.HeaderSize+senderSize:])
	return string(name)
}
