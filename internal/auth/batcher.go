package auth

import (
	"context"
	"sync"

	"github.com/pgherald/pgherald/wire"
)

// batcher bounds how many calls of a function run at once. Callers that wait
// with the same key share one call, but only one that has yet to begin: its
// result is never older than the question. There are at most as many waiting
// calls as waiting callers.
type batcher[K comparable, V any] struct {
	call    func(context.Context, K) (V, error)
	slots   chan struct{}
	ctx     context.Context // ends at close
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu      sync.Mutex
	waiting map[K]*batch[V] // guarded by mu
}

type batch[V any] struct {
	callers   int           // guarded by batcher.mu
	abandoned chan struct{} // closed when the last caller has left before the call began
	done      chan struct{} // closed when value and err are set
	value     V
	err       error
}

func newBatcher[K comparable, V any](limit int, call func(context.Context, K) (V, error)) *batcher[K, V] {
	b := &batcher[K, V]{call: call, slots: make(chan struct{}, limit), waiting: make(map[K]*batch[V])}
	b.ctx, b.cancel = context.WithCancel(context.Background())
	return b
}

func (b *batcher[K, V]) do(ctx context.Context, key K) (none V, _ error) {
	joined := b.join(key)
	if joined == nil {
		return none, wire.Errorf("57P03", "the database system is shutting down")
	}
	select {
	case <-joined.done:
		return joined.value, joined.err
	case <-ctx.Done():
		b.leave(key, joined)
		return none, ctx.Err()
	}
}

func (b *batcher[K, V]) join(key K) *batch[V] {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ctx.Err() != nil {
		return nil
	}
	next := b.waiting[key]
	if next == nil {
		next = &batch[V]{abandoned: make(chan struct{}), done: make(chan struct{})}
		b.waiting[key] = next
		b.running.Go(func() { b.run(key, next) })
	}
	next.callers++
	return next
}

func (b *batcher[K, V]) leave(key K, joined *batch[V]) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if joined.callers--; joined.callers == 0 && b.waiting[key] == joined {
		delete(b.waiting, key)
		close(joined.abandoned)
	}
}

func (b *batcher[K, V]) run(key K, next *batch[V]) {
	select {
	case b.slots <- struct{}{}:
		defer func() { <-b.slots }()
	case <-next.abandoned:
		return
	}
	b.mu.Lock()
	wanted := b.waiting[key] == next
	if wanted {
		delete(b.waiting, key)
	}
	b.mu.Unlock()
	if wanted {
		next.value, next.err = b.call(b.ctx, key)
		close(next.done)
	}
}

func (b *batcher[K, V]) close() {
	b.mu.Lock()
	b.cancel()
	b.mu.Unlock()
	b.running.Wait()
}
