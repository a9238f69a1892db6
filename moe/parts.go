package moe

import (
	"context"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/check"
	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/heap"
)

// Parts is the caller's own memory for a batch. Each part that is given takes the place
// of the field of [Batch] or [Route] that has its name, and must have that field's type
// and shape. Rows, Scales and Origins start at multiples of 16 bytes. No part may overlap
// another, or anything else that the dispatch reads or writes.
//
// Parts are any memory of the device. Unless the exchange is fixed, peers write them, so
// one outside this rank's heap costs a copy, and Groups and Filled cannot be given.
type Parts struct {
	Rows, Scales, Experts, Weights, Origins plait.Tensor
	// Groups and Filled get the counts instead of the route's, which are then undefined.
	Groups, Filled plait.Tensor
}

// batchParts is how many of the parts are a Batch's. They come first.
const batchParts = 5

func (p *Parts) list() [7]*plait.Tensor {
	return [...]*plait.Tensor{&p.Rows, &p.Scales, &p.Experts, &p.Weights, &p.Origins, &p.Groups, &p.Filled}
}

// partRules is in the order of list. Kernels store vectors to the parts that have an alignment.
var partRules = [...]struct {
	name  string
	align uintptr
}{{"Into.Rows", 16}, {"Into.Scales", 16}, {"Into.Experts", 1}, {"Into.Weights", 1}, {"Into.Origins", 16}, {"Into.Groups", 1}, {"Into.Filled", 1}}

// shapes returns the types and shapes of the parts that a dispatch writes.
func (e *Exchange) shapes(route *Route, t *Tokens) (p Parts) {
	shape := plait.Memory{}.Tensor
	rows, scales := t.arriving()
	p.Rows, p.Scales = shape(rows.Type, route.rows, rows.Cols), shape(scales.Type, route.rows, scales.Cols)
	if t.ColumnScales {
		p.Scales.Rows, p.Scales.Cols = route.rows/e.spec.Capacity*scales.Cols, roundUp(e.spec.Capacity, 16/scales.Type.Size())
	}
	p.Weights, p.Origins = shape(t.Weights.Type, route.rows, e.spec.columns()), shape(plait.Int32, route.rows, 2)
	if e.spec.Layout != Padded {
		p.Experts = shape(route.indexType, route.rows, e.spec.columns())
	}
	if route.lane != nil {
		p.Groups, p.Filled = e.laneCounts(route.lane)
	}
	return p
}

// checkParts checks Tokens.Into, once the rest of the tokens is known to be good.
func (e *Exchange) checkParts(c *checker, route *Route, t *Tokens) {
	shapes := e.shapes(route, t)
	given, wanted := t.Into.list(), shapes.list()
	for i, part := range given {
		name, want := partRules[i].name, wanted[i]
		switch {
		case *part == plait.Tensor{}:
			continue
		case i >= batchParts && !e.spec.Fixed:
			c.Refuse("%s needs Spec.Fixed", name)
		case want.Type == 0:
			c.Refuse("%s is given, but this dispatch has no such part", name)
		}
		if c.Tensor(name, part, want.Rows, want.Cols, want.Type); c.Err != nil {
			return
		}
		if check.Bytes(part) == 0 {
			continue
		}
		if align := partRules[i].align; uintptr(part.Pointer())&(align-1) != 0 {
			c.Refuse("%s is at %p, and must be at a multiple of %d", name, part.Pointer(), align)
		}
		if _, inHeap := e.team.Heap().Offset(part.Pointer(), check.Bytes(part)); inHeap && e.outOfReach(part) {
			c.Refuse("%s is in a part of this rank's heap that has been freed", name)
		}
		c.Apart(name, part, "Tokens.Rows", &t.Rows)
		c.Apart(name, part, "Tokens.Scales", &t.Scales)
		c.Apart(name, part, "Tokens.Weights", &t.Weights)
		c.Apart(name, part, "Tokens.Load", &t.Load)
		if route.lane != nil && device.Overlap(part.Pointer(), check.Bytes(part), route.choices, route.tokens*e.spec.TopK*route.indexType.Size()) {
			c.Refuse("%s overlaps the choices", name)
		}
		for j, other := range given[:i] {
			c.Apart(name, part, partRules[j].name, other)
		}
	}
}

// ownOffset returns a tensor's distance from the start of this rank's heap. Outside
// the heap it means nothing to a peer, but takes this rank's kernels to the tensor.
func (e *Exchange) ownOffset(t *plait.Tensor) int64 {
	offset, _ := e.team.Heap().Offset(t.Pointer(), 0)
	return int64(offset)
}

// outOfReach reports whether a part is given, and peers would have to write it but cannot.
func (e *Exchange) outOfReach(part *plait.Tensor) bool {
	return !e.spec.Fixed && check.Bytes(part) > 0 && !e.team.Heap().Backs(int(e.ownOffset(part)), check.Bytes(part))
}

// copyOut fills the given parts that a dispatch has received elsewhere.
func (e *Exchange) copyOut(into *Parts, offer *device.Offer) error {
	given := into.list()
	for i, offset := range [batchParts]int64{offer.Rows, offer.Scales, offer.Experts, offer.Weights, offer.Origins} {
		if part := given[i]; check.Bytes(part) > 0 && offset != e.ownOffset(part) {
			if err := e.team.Queue().Copy(part.Pointer(), e.team.Own(int(offset)), check.Bytes(part)); err != nil {
				return e.team.Fail("dispatch", err)
			}
		}
	}
	return nil
}

// newBatch finds memory for the parts of a batch that are not given or out of reach, and puts the offsets of all in the offer.
func (e *Exchange) newBatch(ctx context.Context, op string, route *Route, t *Tokens, offer *device.Offer) (b Batch, err error) {
	var into Parts
	if t.Into != nil {
		into = *t.Into
	}
	shapes := e.shapes(route, t)
	parts, given := shapes.list(), into.list()
	var bytes [batchParts]int
	for i := range bytes {
		if given[i].Type == 0 || e.outOfReach(given[i]) {
			bytes[i] = check.Bytes(parts[i])
		}
	}
	plan, resultBytes := planBatch(bytes), route.rows*e.spec.Hidden*t.Results.Size()

	var block, results heap.Block
	if l := route.lane; l == nil {
		block, err = e.team.Alloc(ctx, op, heap.Local, plan.size+resultBytes, heap.Align)
		b.team, b.block, results.Offset = e.team, block, block.Offset+plan.size
	} else if block, err = l.batch.get(ctx, e, op, plan.size); err == nil {
		results, err = l.results.get(ctx, e, op, resultBytes)
	}
	if err != nil {
		return Batch{}, err
	}
	b.Results = e.view(results.Offset, t.Results, route.rows, e.spec.Hidden)

	// A part of an earlier batch may be given, whose memory is now this one's.
	c, allocated := e.checker(op), e.view(block.Offset, plait.Bytes, 1, plan.size)
	for i := 0; i < len(given) && t.Into != nil; i++ {
		c.Apart(partRules[i].name, given[i], "the parts that are not given", &allocated)
		c.Apart(partRules[i].name, given[i], "Batch.Results", &b.Results)
	}
	if c.Err != nil {
		e.team.Heap().Free(b.block)
		return Batch{}, c.Err
	}

	var offsets [batchParts]int64
	for i := range offsets {
		part, offset := parts[i], block.Offset+plan.parts[i]
		if offsets[i] = int64(offset); given[i].Type == 0 {
			*part = e.view(offset, part.Type, part.Rows, part.Cols)
		} else if *part = *given[i]; check.Bytes(part) > 0 && bytes[i] == 0 {
			offsets[i] = e.ownOffset(part)
		}
	}
	offer.Rows, offer.Scales, offer.Experts, offer.Weights, offer.Origins = offsets[0], offsets[1], offsets[2], offsets[3], offsets[4]
	b.Rows, b.Scales, b.Experts, b.Weights, b.Origins = shapes.Rows, shapes.Scales, shapes.Experts, shapes.Weights, shapes.Origins
	return b, nil
}
