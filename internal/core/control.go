package core

import (
	"context"
	"errors"

	"github.com/plait-comm/plait/internal/fault"
	"github.com/plait-comm/plait/internal/network"
)

// The first byte of a request to a peer. Other requests are a progress in JSON.
const (
	askHeap  = iota
	askWhy   // has a rank announce the failure of its kernel
	askOffer // leaves a descriptor for a team
	askNetwork
	askState // has a rank say what it is doing
	askLifeline
)

// untilStopped returns a context that also ends when the world does.
func (t *Team) untilStopped(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(t.world.alive, cancel)
	if t.world.Err() != nil {
		cancel() // at once, or a gather could pass the effects of the stop off as its cause
	}
	return ctx, func() { stop(); cancel() }
}

// settle returns an error that left all ranks in step as it is, and fails the
// world for any other. The error has the world's numbers for ranks.
func (t *Team) settle(op string, err error) error {
	err = t.locate(err)
	if err == nil || errors.Is(err, fault.ErrInvalid) || errors.Is(err, fault.ErrNoMemory) {
		return err
	}
	return t.Fail(op, err)
}

// Share returns every rank's note. It does not wait for the queue.
func (t *Team) Share(ctx context.Context, op string, note []byte) ([][]byte, error) {
	if err := t.span.Fence(ctx, op); err != nil {
		return nil, err
	}
	ctx, done := t.beginGather(ctx, op)
	defer done()
	notes, err := t.group.AllGather(ctx, op, note)
	if err != nil {
		return nil, t.Fail(op, t.locate(err))
	}
	return notes, nil
}

// Agree returns, on every rank, the error of the lowest rank that has one. The world
// goes on if that is an ErrInvalid, ErrNoMemory or ErrUnavailable.
func (t *Team) Agree(ctx context.Context, op string, local error) error {
	ctx, done := t.beginGather(ctx, op)
	defer done()
	err := t.group.Agree(ctx, op, t.Label(local))
	if errors.Is(err, fault.ErrUnavailable) {
		return t.locate(err)
	}
	return t.settle(op, err)
}

// peers is a Team as its heap sees it.
type peers Team

func (p *peers) Ask(ctx context.Context, op string, request []byte, fd int) error {
	ctx, done := (*Team)(p).untilStopped(ctx)
	defer done()
	err := p.world.island.Ask(ctx, op, append([]byte{askHeap}, request...), fd)
	if errors.Is(err, fault.ErrTimeout) { // or undoing the request would wait as long again
		return (*Team)(p).Fail(op, err)
	}
	return err
}

func (p *peers) Admit(offset int) error {
	return p.onNetworks(func(n *network.Network) error { return n.Admit(offset) })
}

func (p *peers) Retire(ctx context.Context, offset int) error {
	return p.onNetworks(func(n *network.Network) error { return n.Retire(ctx, offset) })
}

func (p *peers) onNetworks(do func(*network.Network) error) (err error) {
	if n := p.world.network.Load(); n != nil {
		err = do(n)
	}
	if l := p.world.lifeline.Load(); l != nil {
		err = errors.Join(err, do(l.net))
	}
	return err
}

// Same returns an error on all ranks unless they give equal values. mismatch describes
// the first rank whose value is not rank 0's; both are blamed.
func Same[T comparable](ctx context.Context, t *Team, op string, value T, mismatch func(first, other T, rank int) *fault.Error) error {
	values, err := Gather(ctx, t, op, value)
	for rank, other := range values {
		if other != values[0] {
			return t.Label(mismatch(values[0], other, rank).Blame(0, rank))
		}
	}
	return err
}
