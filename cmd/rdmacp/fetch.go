//go:build linux

package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/gob"
	"errors"
	"io"
	"iter"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn/transfer"
)

// maxFailures is room for the failures in one answer.
const maxFailures = 1 << 20

// result is the server's answer for one piece: its bytes or their sum, or else an error.
type result struct {
	piece
	bytes []byte
	err   error
}

// fetch is many requests of one kind, of which several are in flight.
type fetch struct {
	*remote
	verb string
	// wait waits for the batch of one request.
	wait func(*transfer.Transfer) error
	// handle gets the results of each request, on several goroutines at once. inOrder, if
	// not nil, then gets them in the order of the pieces.
	handle, inOrder func(context.Context, []result) error
}

// request is the pieces of one request. turn is closed when inOrder is done with the
// request before it, and next when it is done with this one.
type request struct {
	results    []result
	argument   []byte
	bytes      int64
	turn, next chan struct{}
}

func (f fetch) run(ctx context.Context, pieces iter.Seq[piece]) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	requests := make(chan *request)
	var workers sync.WaitGroup
	for range requestsInFlight {
		workers.Go(func() {
			var into buffer
			defer into.close()
			for r := range requests {
				err := f.serve(ctx, &into, r)
				if err != nil {
					fail(err)
				}
			}
		})
	}
	for r := range f.group(pieces) {
		if ctx.Err() != nil {
			break
		}
		requests <- r
	}
	close(requests)
	workers.Wait()
	return context.Cause(ctx)
}

func (f fetch) group(pieces iter.Seq[piece]) iter.Seq[*request] {
	limit := int64(maxData)
	if f.verb == verbSums {
		limit = maxSummed
	}
	return func(yield func(*request) bool) {
		r := &request{turn: make(chan struct{}), next: make(chan struct{})}
		close(r.turn)
		for p := range pieces {
			if len(r.results) > 0 && (p.length > limit-r.bytes || len(r.argument) > maxArgument-maxPieceText) {
				if !yield(r) {
					return
				}
				r = &request{turn: r.next, next: make(chan struct{})}
			}
			r.results, r.argument, r.bytes = append(r.results, result{piece: p}), p.append(r.argument), r.bytes+p.length
		}
		if len(r.results) > 0 {
			yield(r)
		}
	}
}

func (f fetch) serve(ctx context.Context, into *buffer, r *request) error {
	answer, err := f.ask(ctx, into, f.verb, string(r.argument), maxData+maxFailures, f.wait)
	if err == nil {
		err = r.split(f.verb, answer)
	}
	if err == nil {
		err = f.handle(ctx, r.results)
	}
	if err != nil || f.inOrder == nil {
		return err
	}
	select {
	case <-r.turn:
	case <-ctx.Done():
		return ctx.Err()
	}
	err = f.inOrder(ctx, r.results)
	if err == nil {
		close(r.next)
	}
	return err
}

func (r *request) split(verb string, answer []byte) error {
	for i := range r.results {
		size := answerSize(verb, r.results[i].piece)
		if size > len(answer) {
			return errDamaged
		}
		r.results[i].bytes, answer = answer[:size], answer[size:]
	}
	var failed failures
	if len(answer) > 0 && gob.NewDecoder(bytes.NewReader(answer)).Decode(&failed) != nil {
		return errDamaged
	}
	for i, text := range failed {
		if i < 0 || i >= len(r.results) {
			return errDamaged
		}
		r.results[i].bytes, r.results[i].err = nil, errors.New(printable(text))
	}
	return nil
}

// sums has the server hash pieces, and gives the results to handle.
func (r *remote) sums(ctx context.Context, pieces iter.Seq[piece], handle func(context.Context, []result) error) error {
	return fetch{remote: r, verb: verbSums, wait: (*transfer.Transfer).Wait, handle: handle}.run(ctx, pieces)
}

// matches reports whether a local file has the piece whose sum the result is.
func (r result) matches(ctx context.Context, local io.ReaderAt) bool {
	var sum [sha256.Size]byte
	return r.err == nil && sumOf(ctx, sum[:], local, r.piece) == nil && bytes.Equal(sum[:], r.bytes)
}
