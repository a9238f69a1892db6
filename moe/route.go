package moe

import (
	"unsafe"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/heap"
)

// Route is where every token of every rank goes. It serves any number of
// dispatches and combines, and many may be alive at once. Its fields describe
// what this rank receives, and are valid until Release.
//
// Unless it is fixed, a route also serves the team's other exchanges whose [Spec] differs
// only in Hidden, SMs and Push, even after its own is closed.
//
// A fixed exchange has at most [Lanes] routes alive. Their slices are nil, and
// their tensors are filled in by Dispatch.
type Route struct {
	// Rows is the number of rows in a batch, padding included.
	Rows int
	// FromRank has the number of tokens from each rank.
	FromRank []int
	// PerExpert has the number of choices of each local expert.
	PerExpert []int
	// Starts has the first row of each local expert's group, in ByExpert.
	Starts []int
	// Groups has the same on the device, in stream order: an Int32 tensor whose
	// first row is PerExpert and whose second, except in ByRank, is Starts.
	Groups plait.Tensor
	// Filled is one Int32 on the device: how many of a fixed batch's rows are in
	// use, padding between groups included. Padded has none.
	Filled plait.Tensor

	exchange     *Exchange
	id           int32
	tokens, rows int
	indexType    plait.DType
	block        heap.Block
	plan         routePlan
	counts       *counts
	mostTokens   int   // on any rank, if the team spans islands
	lane         *lane // in place of the last four, in a fixed exchange
	choices      unsafe.Pointer
}

// counts is the memory behind a route's slices.
type counts struct{ fromRank, perExpert, starts []int }

// call names an exchange and the route in a way that all ranks share. A rank that replays
// a graph may meet one that does not, so a fixed route goes by its lane.
func (r *Route) call(e *Exchange, op device.Op) device.Call {
	call := device.Call{Op: op, Exchange: e.id, Route: r.id}
	if r.lane != nil {
		call.Route = r.lane.index
	}
	if r.exchange != e {
		call.Shards = uint64(r.exchange.id)
	}
	return call
}

func (r *Route) offer() device.Offer {
	return device.Offer{Tokens: int32(r.tokens), IndexSize: int32(r.indexType.Size()), Slots: int64(r.block.Offset + r.plan.slots)}
}

func (r *Route) groups() *int32 {
	offset := r.block.Offset + r.plan.groups
	if r.lane != nil {
		offset = r.lane.offset + r.exchange.plan.lane.groups
	}
	return (*int32)(r.exchange.team.Own(offset))
}

func (r *Route) live() bool {
	if r.lane != nil {
		return r.lane.taken && r.lane.holder == r.id
	}
	return r.exchange.team.Heap().Live(r.block)
}

// Release frees the route in stream order. It needs no peer, and releasing a
// route again does nothing. What was sent along it must still be received.
func (r Route) Release() {
	e := r.exchange
	if e == nil || e.team.EnterLocal("release") != nil {
		return
	}
	defer e.team.Leave()
	switch {
	case !r.live():
	case r.lane != nil:
		r.lane.taken = false
	default:
		e.team.Heap().Free(r.block)
		e.spare = append(e.spare, r.counts)
	}
}
