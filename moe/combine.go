package moe

import (
	"context"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/check"
	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/heap"
)

// Results is what goes into a rank's part of Combine. Ranks must agree on the
// type of Rows, and on having gradients.
type Results struct {
	// Rows is [Route.Rows, Hidden] of BF16, FP16 or Float32, in the order of a
	// batch. Padding is not read.
	Rows plait.Tensor
	// Gradients, if given, is Float32 in the shape of Batch.Weights.
	Gradients plait.Tensor

	// Weights, if given, is [tokens, TopK] of Float32, and multiplies the rows of
	// this rank's own tokens. It needs a layout in which a row is one expert's.
	Weights plait.Tensor
	// Biases, where given, are [tokens, Hidden] of the type of Rows. One may be
	// Sums.Rows itself.
	Biases [device.MaxBiases]plait.Tensor
}

// Sums is where Combine writes.
type Sums struct {
	// Rows is [tokens, Hidden] of the type of Results.Rows.
	Rows plait.Tensor
	// Gradients is [tokens, TopK] of Float32, if and only if Results has gradients.
	// In ByRank a slot gets the sum of its column over the token's rows.
	Gradients plait.Tensor
}

// Combine brings the experts' results back along a route and sums them for each
// token: in float32, from zero, first the biases and then the rows, in order of
// rank (ByRank) or slot (ByExpert). Each product with a weight is rounded to
// float32, and the sum once more to its type. If it fails midway, sums are NaN.
//
// Unless the exchange is fixed, the rows of each other island are first summed there
// and rounded to their type. That partial sum takes the place of the first of them.
func (e *Exchange) Combine(ctx context.Context, route Route, results Results, sums Sums) error {
	return e.runCombine(ctx, &route, &results, &sums, whole)
}

// SendCombine is the first half of Combine in a fixed exchange, and waits for no
// peer. Later work may change Results.Rows and Results.Gradients, unless they are in
// the batch. [Exchange.Receive] reads the weights and biases, and writes the sums.
func (e *Exchange) SendCombine(ctx context.Context, route Route, results Results, sums Sums) error {
	return e.runCombine(ctx, &route, &results, &sums, device.Send)
}

func (e *Exchange) runCombine(ctx context.Context, route *Route, results *Results, sums *Sums, halves device.Halves) error {
	const op = "combine"
	if err := e.enter(ctx, op); err != nil {
		return err
	}
	defer e.team.Leave()
	if err := e.checkResults(op, route, results, sums, halves); err != nil {
		return e.team.Refuse(ctx, op, err)
	}

	k := &e.combine
	if route.lane != nil {
		k = &route.lane.combine.Combine
	}
	*k = device.Combine{
		Model: e.model, Rows: results.Rows.Pointer(), Weights: (*float32)(results.Weights.Pointer()),
		Out: sums.Rows.Pointer(), Gradients: (*float32)(sums.Gradients.Pointer()),
		Pitch: int32(ringPitch(e.spec.Hidden, results.Rows.Type)), Terms: int32(e.plan.terms),
	}
	for i := range results.Biases {
		k.Biases[i] = results.Biases[i].Pointer()
	}
	call, offer := &k.Message.Call, &k.Message.Offer
	*call, *offer = route.call(e, device.OpCombine), route.offer()
	call.Type, call.RowBytes = results.Rows.Type, int32(check.RowBytes(&results.Rows))
	call.Weights = flag(results.Gradients.Type != 0)
	offer.Rows = e.offsetOf(&results.Rows)
	if e.spec.Push {
		offer.Rows = device.Private
	}
	if route.lane != nil {
		return e.combineOnLane(ctx, route.lane, results, halves)
	}
	return e.combineInChunks(ctx, op, route, results)
}

// combineOnLane completes and runs a lane's combine. It ends without waiting for
// its peers' reads, so they may read only what the lane's next dispatch guards.
func (e *Exchange) combineOnLane(ctx context.Context, l *lane, results *Results, halves device.Halves) error {
	k, plan := &l.combine, &e.plan.lane
	k.Lane, k.RowGradients = e.laneArgs(l, halves), (*float32)(results.Gradients.Pointer())
	k.Ring, k.RingCopy, k.GradientsInbox = int64(l.offset+plan.ring), int64(plan.ringCopy), int64(l.offset+plan.gradients)
	if offer, size := &k.Message.Offer, check.Bytes(&results.Rows); offer.Rows%16 != 0 ||
		!l.results.holds(offer.Rows, size) && !l.batch.holds(offer.Rows, size) {
		offer.Rows = device.Private
	}
	if err := e.start(ctx, l, k, &k.Lane); err != nil {
		return err
	}
	return e.outcome("combine", halves)
}

// combineInChunks completes and runs the exchange's own combine.
func (e *Exchange) combineInChunks(ctx context.Context, op string, route *Route, results *Results) error {
	k := &e.combine
	k.Ring = int64(e.block.Offset + e.plan.ring)
	k.Chunk = int32(e.plan.ringTokens * ringPitch(e.spec.Hidden, plait.Float32) / int(k.Pitch))

	// Gradients are small, and always read from the heap.
	offer := &k.Message.Offer
	if offer.Weights = e.offsetOf(&results.Gradients); offer.Weights == device.Private {
		size := check.Bytes(&results.Gradients)
		staged, err := e.team.Alloc(ctx, op, heap.Local, size, heap.Align)
		if err != nil {
			return e.team.Refuse(ctx, op, err)
		}
		defer e.team.Heap().Free(staged)
		if err := e.team.Queue().Copy(e.team.Own(staged.Offset), results.Gradients.Pointer(), size); err != nil {
			return e.team.Fail(op, err)
		}
		offer.Weights = int64(staged.Offset)
	}
	if e.span != nil {
		return e.span.combine(ctx, route, k)
	}
	return e.team.Run(ctx, k, e.spec.SMs)
}

// offsetOf returns where peers can read a tensor, or device.Private.
func (e *Exchange) offsetOf(t *plait.Tensor) int64 {
	if t.Rows == 0 {
		return 0
	}
	if offset, ok := e.team.Heap().Offset(t.Pointer(), check.Bytes(t)); ok {
		return int64(offset)
	}
	return device.Private
}

func (e *Exchange) checkResults(op string, route *Route, r *Results, s *Sums, halves device.Halves) error {
	c := e.checker(op)
	if c.route(e, route, halves); c.Err == nil && route.lane != nil && !route.lane.dispatched {
		c.Refuse("nothing was dispatched along the route")
	}
	hidden, topK := e.spec.Hidden, e.spec.TopK
	c.tensor("Results.Rows", &r.Rows, route.rows, hidden, plait.BF16, plait.FP16, plait.Float32)
	if e.spec.Fixed && r.Rows.Type.Size() > e.spec.Results.Size() {
		c.Refuse("Results.Rows has type %v, which is wider than the %v of Spec.Results", r.Rows.Type, e.spec.Results)
	}
	c.tensor("Sums.Rows", &s.Rows, route.tokens, hidden, r.Rows.Type)
	if c.optional("Results.Weights", &r.Weights, route.tokens, topK, plait.Float32) && e.spec.Layout == ByRank {
		c.Refuse("Results.Weights is given, but a row by rank sums several experts: apply Batch.Weights to each before Combine")
	}
	if c.optional("Results.Gradients", &r.Gradients, route.rows, e.spec.columns(), plait.Float32) !=
		c.optional("Sums.Gradients", &s.Gradients, route.tokens, topK, plait.Float32) {
		c.Refuse("only one of Results.Gradients and Sums.Gradients is given")
	}
	c.Apart("Sums.Rows", &s.Rows, "Sums.Gradients", &s.Gradients)
	apartFromSums := func(name string, t *plait.Tensor) {
		c.Apart("Sums.Rows", &s.Rows, name, t)
		c.Apart("Sums.Gradients", &s.Gradients, name, t)
	}
	apartFromSums("Results.Rows", &r.Rows)
	apartFromSums("Results.Gradients", &r.Gradients)
	apartFromSums("Results.Weights", &r.Weights)
	for i := range r.Biases {
		bias := &r.Biases[i]
		c.optional("a bias", bias, route.tokens, hidden, r.Rows.Type)
		c.Apart("Sums.Gradients", &s.Gradients, "a bias", bias)
		if bias.Pointer() != s.Rows.Pointer() {
			c.Apart("Sums.Rows", &s.Rows, "a bias", bias)
		}
	}
	return c.Err
}
