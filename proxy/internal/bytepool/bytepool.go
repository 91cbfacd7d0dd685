// Package bytepool lends byte buffers, so that a connection holds one only
// while it has bytes in hand.
package bytepool

import "sync"

// Buffers that grew beyond maxKept are left to the collector.
const maxKept = 256 << 10

var pool = sync.Pool{New: func() any { return new([]byte) }}

// Queue is a first-in, first-out sequence of bytes. The zero value is empty.
type Queue struct {
	data *[]byte // nil while empty
	head int
}

// Bytes returns the content, valid until the queue is next changed.
func (q *Queue) Bytes() []byte {
	if q.data == nil {
		return nil
	}
	return (*q.data)[q.head:]
}

// Len returns the number of bytes queued.
func (q *Queue) Len() int { return len(q.Bytes()) }

// Cap returns the memory that it holds.
func (q *Queue) Cap() int {
	if q.data == nil {
		return 0
	}
	return cap(*q.data)
}

// Tail returns the slice to append to, for callers that encode in place.
func (q *Queue) Tail() *[]byte {
	if q.data == nil {
		q.data = pool.Get().(*[]byte)
	}
	if q.head > len(*q.data)/2 {
		*q.data, q.head = append((*q.data)[:0], q.Bytes()...), 0
	}
	return q.data
}

// Append adds data at the end.
func (q *Queue) Append(data []byte) {
	if len(data) > 0 {
		tail := q.Tail()
		*tail = append(*tail, data...)
	}
}

// Discard drops the first n bytes.
func (q *Queue) Discard(n int) {
	if q.head += n; q.Len() == 0 {
		q.Reset()
	}
}

// Clear empties the queue and keeps its buffer, for an owner that is few and busy.
func (q *Queue) Clear() {
	if q.data == nil || cap(*q.data) > maxKept {
		q.Reset()
		return
	}
	*q.data, q.head = (*q.data)[:0], 0
}

// Reset empties the queue and gives its buffer back.
func (q *Queue) Reset() {
	if q.data != nil && cap(*q.data) <= maxKept {
		*q.data = (*q.data)[:0]
		pool.Put(q.data)
	}
	*q = Queue{}
}
