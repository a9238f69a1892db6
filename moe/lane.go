package moe

import (
	"cmp"
	"context"
	"slices"
	"unsafe"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/check"
	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/heap"
)

// A lane is what a route of a fixed exchange runs on; see device.Lane. A graph may
// hold any address that a lane has ever used, so its memory stays until Close.
type lane struct {
	index  int32
	offset int // of its part of the exchange's block

	holder            int32 // the last route to take it
	taken, dispatched bool
	sent              device.Kernel // whose second half is still to come
	sentArgs          *device.Lane

	mirrors        device.Mirrors // of a span, or with a mask
	mask           device.Mask
	batch, results reserve
	into           Parts // of the last dispatch, whose offsets alone would not keep Go's memory alive
	dispatch       device.FixedDispatch
	combine        device.FixedCombine
}

// whole is both halves of a call, in one kernel.
const whole = device.Send | device.Receive

// A reserve has a block for each size that outgrew those before it.
type reserve []heap.Block

// get returns a block of at least size bytes.
func (r *reserve) get(ctx context.Context, e *Exchange, op string, size int) (heap.Block, error) {
	if last := len(*r) - 1; last >= 0 && (*r)[last].Size >= size {
		return (*r)[last], nil
	}
	var block heap.Block
	var err error
	if e.mask != nil {
		block, err = e.mask.Alloc(op, size)
	} else {
		block, err = e.team.Alloc(ctx, op, heap.Local, size, heap.Align)
	}
	if block.Size > 0 {
		*r = append(*r, block)
	}
	return block, err
}

func (r reserve) holds(offset int64, size int) bool {
	return slices.ContainsFunc(r, func(b heap.Block) bool { return int(offset) >= b.Offset && int(offset)+size <= b.Offset+b.Size })
}

// takeLane gives a route the first free lane, and launches nothing.
func (e *Exchange) takeLane(ctx context.Context, op string, r Route, choices *plait.Tensor) (Route, error) {
	c := e.checker(op)
	c.choices(&e.spec, choices)
	// Which lane that is must not depend on which calls this rank has split.
	free := slices.IndexFunc(e.lanes, func(l *lane) bool { return !l.taken })
	if free < 0 {
		c.Refuse("%d routes are alive, which is the most for a fixed exchange: release one", Lanes)
	} else if e.lanes[free].sent != nil {
		c.Refuse("a released route's last call is sent but not received: call Receive")
	}
	if c.Err != nil {
		return Route{}, e.team.Refuse(ctx, op, c.Err)
	}
	l := e.lanes[free]
	l.holder, l.taken, l.dispatched = r.id, true, false
	r.lane, r.choices, r.rows = l, choices.Pointer(), e.spec.batchRows(len(e.local))
	r.Rows = r.rows
	r.Groups, r.Filled = e.laneCounts(l)
	return r, nil
}

// laneCounts returns Route.Groups and Route.Filled.
func (e *Exchange) laneCounts(l *lane) (groups, filled plait.Tensor) {
	if e.spec.Layout != Padded {
		filled = e.view(l.offset+e.plan.lane.filled, plait.Int32, 1, 1)
	}
	return e.groups(l.offset + e.plan.lane.groups), filled
}

// Results returns what Batch.Results would be for a route of a fixed exchange, with elements
// of type t. It needs no peer, and may be called during a capture. Nothing may write to
// the tensor before the route's dispatch is received, since peers may still be reading it.
func (e *Exchange) Results(ctx context.Context, route Route, t plait.DType) (plait.Tensor, error) {
	const op = "find the results"
	if err := e.enter(ctx, op); err != nil {
		return plait.Tensor{}, err
	}
	defer e.team.Leave()
	c := e.checker(op)
	if !e.spec.Fixed {
		c.Refuse("only a fixed exchange keeps results: set Tokens.Results, or use Team.AllocLocal")
	}
	c.liveRoute(e, &route)
	if c.resultType(&e.spec, "the type", t); c.Err != nil {
		return plait.Tensor{}, e.team.Label(c.Err)
	}
	block, err := route.lane.results.get(ctx, e, op, route.rows*e.spec.Hidden*t.Size())
	if err != nil {
		return plait.Tensor{}, e.team.Label(err)
	}
	return e.view(block.Offset, t, route.rows, e.spec.Hidden), nil
}

func (e *Exchange) laneArgs(l *lane, halves device.Halves) device.Lane {
	return device.Lane{
		OwnInboxes: int64(l.offset + e.plan.lane.inboxes), Placed: int64(l.offset + e.plan.lane.placed),
		OtherInboxes: int64(e.lanes[1-l.index].offset + e.plan.lane.inboxes),
		Halves:       halves, Holder: l.holder, MaxTokens: int32(e.spec.MaxTokens),
	}
}

// start runs a lane's kernel, and keeps it if that is only its first half.
func (e *Exchange) start(ctx context.Context, l *lane, k device.Kernel, args *device.Lane) (err error) {
	if args.Halves == device.Send {
		l.sent, l.sentArgs = k, args
	}
	switch {
	case e.mask != nil:
		err = e.mask.Run(ctx, device.SpanLane{Kernel: k, Lane: args, Mirrors: &l.mirrors}, &l.mask, e.spec.SMs)
	case e.span != nil:
		err = e.span.runLane(ctx, l, k, args)
	default:
		err = e.team.Run(ctx, k, e.spec.SMs)
	}
	if args == &l.dispatch.Lane && args.Halves&device.Receive != 0 {
		err = cmp.Or(err, e.copyGroups(l))
	}
	return err
}

// copyGroups gives the caller its Groups by rank. Those have one row, and a kernel needs room for two.
func (e *Exchange) copyGroups(l *lane) error {
	to := &l.into.Groups
	if e.spec.Layout != ByRank || to.Cols == 0 {
		return nil
	}
	if err := e.team.Queue().Copy(to.Pointer(), unsafe.Pointer(l.dispatch.Groups), check.Bytes(to)); err != nil {
		return e.team.Fail("dispatch", err)
	}
	return nil
}

// Receive is the second half of the route's [Exchange.SendDispatch] or
// [Exchange.SendCombine]. It waits only for the peers' first halves.
func (e *Exchange) Receive(ctx context.Context, route Route) error {
	const op = "receive"
	if err := e.enter(ctx, op); err != nil {
		return err
	}
	defer e.team.Leave()
	l := route.lane
	if route.exchange != e || l == nil || l.holder != route.id || l.sent == nil {
		return e.team.Label(invalid(op, "on rank %d, this exchange has sent nothing along the route", e.team.Rank()).
			Blame(e.team.Rank()).Advise("call SendDispatch or SendCombine first"))
	}
	k := l.sent
	l.sent, l.sentArgs.Halves = nil, device.Receive
	if err := e.start(ctx, l, k, l.sentArgs); err != nil {
		return err
	}
	return e.outcome(op, device.Receive)
}

// freeLanes comes after all ranks' work is done.
func (e *Exchange) freeLanes() {
	for _, l := range e.lanes {
		for _, block := range slices.Concat(l.batch, l.results) {
			if e.mask != nil {
				e.mask.Release(block)
			} else {
				e.team.Heap().Free(block)
			}
		}
		l.batch, l.results = nil, nil
	}
}
