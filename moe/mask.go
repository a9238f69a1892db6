package moe

import (
	"context"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/device"
)

// maskLanes readies a maskable exchange. It is collective.
func (e *Exchange) maskLanes(ctx context.Context, op string) (err error) {
	if e.mask, err = e.team.Mask(ctx, op, e.block); err != nil {
		e.team.Heap().Unclaim(e.block)
		return err
	}
	plan := &e.plan.lane
	for _, l := range e.lanes {
		l.mirrors, l.mask = plan.mirrors, e.mask.Args()
		l.mirrors.Offset, l.mirrors.Reach = plan.mirrors.Offset+int64(l.offset), e.mask.Reach()
		for rank := range l.mirrors.Here {
			if l.mirrors.Here[rank] = int16(rank); rank >= e.team.Size() || rank == e.team.Rank() {
				l.mirrors.Here[rank] = -1
			}
		}
		l.mask.Posts, l.mask.Mailbox = int64(l.offset+plan.counters), int64(plan.mailbox)
		l.mask.Gradients, l.mask.Depth = int64(plan.gradients), int32(plan.depth)
	}
	return nil
}

// outcome returns the error of a call that has gone well.
func (e *Exchange) outcome(op string, halves device.Halves) error {
	if e.mask == nil || halves&device.Receive == 0 {
		return nil
	}
	return e.mask.Outcome(op)
}

// Masked returns the ranks that this one's calls go without, in rising order. On a GPU, it knows only of
// the calls that have run. It does not wait, and any goroutine may call it at any time.
//
// All maskable exchanges of a team have one mask. Each rank has its own.
func (e *Exchange) Masked() []int {
	if e.mask == nil {
		return nil
	}
	return e.mask.Ranks()
}

// CopyMask is [Exchange.Masked] in stream order, and can be captured. It fills in a [1, ranks] tensor of
// Int32, with 1 for a rank that is masked and 0 for the others. It needs no peer.
func (e *Exchange) CopyMask(ctx context.Context, to plait.Tensor) error {
	const op = "copy the mask"
	if err := e.team.EnterToWait(op); err != nil {
		return err
	}
	defer e.team.Leave()
	c := e.checker(op)
	c.maskable(e)
	if c.tensor("the mask", &to, 1, e.team.Size(), plait.Int32); c.Err != nil {
		return e.team.Label(c.Err)
	}
	return e.mask.Copy(ctx, op, (*int32)(to.Pointer()))
}

// Mask has this rank's calls go without a peer, including those that are queued or waiting. The peer then
// goes without this rank. It does not wait, and any goroutine may call it at any time. A send to another
// island that the peer holds up ends within a second, and then the peer is lost to all teams' maskable exchanges.
func (e *Exchange) Mask(rank int) error {
	c := e.checker("mask a rank")
	if c.maskable(e); rank < 0 || rank >= e.team.Size() || rank == e.team.Rank() {
		c.Refuse("%d is not the number of a peer in a team of %d", rank, e.team.Size())
	}
	if c.Err == nil {
		e.mask.Ask(rank)
	}
	return e.team.Label(c.Err)
}

// Unmask takes back [Exchange.Mask], after waiting for queued work. It does nothing for a rank that
// is not masked, and returns [plait.ErrInvalid] once a call has gone without the rank.
func (e *Exchange) Unmask(ctx context.Context, rank int) error {
	const op = "unmask a rank"
	if err := e.team.EnterToWait(op); err != nil {
		return err
	}
	defer e.team.Leave()
	c := e.checker(op)
	if c.maskable(e); rank < 0 || rank >= e.team.Size() {
		c.Refuse("%d is not the number of a rank in a team of %d", rank, e.team.Size())
	}
	if c.Err != nil {
		return e.team.Label(c.Err)
	}
	return e.mask.TakeBack(ctx, op, rank)
}

func (c *checker) maskable(e *Exchange) {
	if e.mask == nil {
		c.Refuse("the exchange has no mask: set Spec.Maskable")
	}
}
