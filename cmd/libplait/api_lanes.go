//go:build cgo

package main

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/check"
	"github.com/plait-comm/plait/moe"
)

// Languages with a garbage collector release routes when they like, and differently on each rank. So
// which route has which lane follows from the collective calls alone. A layer that is combined before
// the next begins always takes the first lane, whether its rank replays a graph or not.

// lanes has the routes on a fixed exchange's lanes, released or not.
type lanes struct {
	routes [moe.Lanes]*route
	newest int
}

// A turn is how far a route has come on its lane.
type turn struct {
	choices              plait.Tensor
	lasting              bool
	dispatched, combined bool
	sent                 atomic.Bool // a release reads it without the lock
}

// seat gives a route the first lane whose work is done, or else the older.
func (e *exchange) seat(ctx context.Context, r *route) (err error) {
	c := check.Call{Team: e.team.core()}
	if c.Tensor("", &r.choices, r.choices.Rows, e.topK, plait.Int32, plait.Int64); c.Err != nil || r.choices.Rows > e.maxTokens {
		_, err = e.Route(ctx, r.choices) // refuses them, and no route has lost its lane
		return err
	}
	l := &e.lanes
	lane := slices.IndexFunc(l.routes[:], func(held *route) bool { return held == nil || held.combined && !held.sent.Load() })
	if lane < 0 {
		if lane = 1 - l.newest; l.routes[lane].sent.Load() {
			lane = l.newest
		}
		if l.routes[lane].sent.Load() {
			return e.team.refuse("route", "%d calls are sent but not received, which is the most", moe.Lanes)
		}
	}
	if held := l.routes[lane]; held != nil {
		held.Release()
	}
	l.routes[lane] = nil
	if r.Route, err = e.Route(ctx, r.choices); err == nil {
		l.routes[lane], l.newest, r.dispatched, r.combined = r, lane, false, false
	}
	return err
}

// reseat gives a route a lane again, if it has lost its own. The call refuses a route of another exchange.
func (e *exchange) reseat(ctx context.Context, op string, r *route) error {
	switch {
	case !e.fixed || r.exchange != e || slices.Contains(e.lanes.routes[:], r):
		return nil
	case !r.lasting:
		return e.team.refuse(op, "a later dispatch has taken this handle's place: at most %d are in flight, and a combined one makes way", moe.Lanes)
	}
	return e.seat(ctx, r)
}

// made reports whether a call with that error has taken its turn.
func made(err error) bool { return err == nil || errors.Is(err, plait.ErrPartial) }

func (e *exchange) dispatchInTurn(ctx context.Context, r *route, tokens *moe.Tokens, split bool) error {
	err := e.reseat(ctx, "dispatch", r)
	switch {
	case err != nil:
	case split:
		_, err = e.SendDispatch(ctx, r.Route, *tokens)
	default:
		_, err = e.Dispatch(ctx, r.Route, *tokens)
	}
	if made(err) {
		r.dispatched, r.combined = true, false
		r.sent.Store(split)
	}
	return err
}

func (e *exchange) combineInTurn(ctx context.Context, r *route, results *moe.Results, sums *moe.Sums, split bool) error {
	err := e.reseat(ctx, "combine", r)
	if err == nil && e.fixed && r.lasting && !r.dispatched {
		// Rows have a fixed order, so a dispatch of any byte for each token finds them again.
		err = e.dispatchInTurn(ctx, r, &moe.Tokens{Rows: r.choices.Tensor(plait.Bytes, r.choices.Rows, 1)}, false)
	}
	switch {
	case !made(err):
	case split:
		err = e.SendCombine(ctx, r.Route, *results, *sums)
	default:
		err = e.Combine(ctx, r.Route, *results, *sums)
	}
	if made(err) {
		r.combined = true
		r.sent.Store(split)
	}
	return err
}
