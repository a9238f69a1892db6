package core

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/plait-comm/plait/internal/bootstrap"
	"github.com/plait-comm/plait/internal/fault"
	"github.com/plait-comm/plait/internal/network"
)

const opShrink = "shrink"

// Shrink fails the world, and returns a new one of the ranks that call it.
func (w *World) Shrink(ctx context.Context) (*World, error) {
	if w.closing.Load() || !w.hold.share() {
		return nil, fault.New(opShrink, fault.ErrClosed, "rank %d has closed its world", w.rank).Advise("call Shrink before Close")
	}
	// If the world is closed meanwhile, the device is left to this call.
	defer func() { _ = awaitRelease(func() error { return w.hold.release(nil) }) }()
	if err := w.windDown(ctx); err != nil {
		return nil, fault.From(opShrink, err)
	}
	made, former, err := w.mesh.Shrink(ctx, w.joinSuccessor)
	if err != nil {
		return nil, err
	}
	next := (*World)(made.(*successor))
	next.former = former
	w.next.Store(next)
	w.log.Info("shrank", "from", w.ranks, "to", next.ranks, "as", next.rank)
	return next, nil
}

// windDown fails the world and waits for its queued work, which could otherwise write to the
// caller's memory under the next world's.
func (w *World) windDown(ctx context.Context) (err error) {
	why := fault.New(opShrink, fault.ErrPeerLost, "rank %d is shrinking the world", w.rank).
		Blame(w.rank).Advise("call Shrink on every rank that is to go on")
	if w.Err() == nil {
		_ = w.fail(why)
	}
	if w.endMasks(why) {
		defer time.AfterFunc(network.DrainWait, w.lifeline.Load().stop).Stop()
	}
	for _, t := range w.usersTeams() {
		if err == nil && t.EnterLocal(opShrink) == nil {
			err = t.Label(t.drain(ctx, opShrink, w.timeout))
			t.Leave()
		}
	}
	// Peers mask this rank only after what its last calls sent has landed.
	err = cmp.Or(err, w.lifeline.Load().shut(w, w.timeout))
	if w.quit(why); err == nil && w.next.Load() == nil {
		_ = awaitRelease(w.hold.tidy) // the last Close returns any error
	}
	return err
}

// joinSuccessor joins a job as this world joined its own, until attempt ends.
func (w *World) joinSuccessor(attempt context.Context, job bootstrap.Job) (bootstrap.Successor, error) {
	ctx, cancel := context.WithCancel(w.joined)
	defer cancel()
	defer context.AfterFunc(attempt, cancel)()
	o := w.options
	o.Job, o.inherited = job, w.hold
	next, err := Join(ctx, o)
	return (*successor)(next), err
}

// FormerRanks returns each rank's number in the world that this one was shrunk from, or nil.
func (w *World) FormerRanks() []int { return w.former }

// Latest returns the last world that descends from this one by Shrink, or else this one.
func (w *World) Latest() *World {
	for w.next.Load() != nil {
		w = w.next.Load()
	}
	return w
}

// CloseAllAfter closes a world and all that descend from it, the last open one by CloseAfter.
func (w *World) CloseAllAfter(wait func()) (err error) {
	last := w
	for next := w.next.Load(); next != nil; next = next.next.Load() {
		if next.closing.Load() {
			err = errors.Join(err, next.Close())
		} else {
			err, last = errors.Join(err, last.Close()), next
		}
	}
	return errors.Join(err, last.CloseAfter(wait))
}

// successor is a World as the mesh that it was shrunk from sees it.
type successor World

func (s *successor) Mesh() *bootstrap.Mesh { return s.mesh }
func (s *successor) Close() error          { return (*World)(s).Close() }
