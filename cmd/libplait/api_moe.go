package main

// #include "api.h"
import "C"

import (
	"cmp"
	"context"
	"unsafe"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/fault"
	"github.com/plait-comm/plait/moe"
)

type exchange struct {
	owned
	*moe.Exchange
	fixed           bool
	topK, maxTokens int
	// The team's mu guards these.
	lanes lanes
	into  moe.Parts
}

type route struct {
	owned
	moe.Route
	exchange *exchange
	next     *route // among the team's released
	turn            // in a fixed exchange
}

func findRoute(handle C.plait_route) *route { return find[*route]("route", handle.id) }

// findRoute keeps out another team's route, which another lock guards.
func (e *exchange) findRoute(handle C.plait_route) *route {
	r := findRoute(handle)
	if r.team != e.team {
		panic(fault.New("call", plait.ErrInvalid, "the route is another team's"))
	}
	return r
}

//export plaitCount
func plaitCount(handle C.plait_team, choices *C.plait_tensor, c *C.plait_counts, stream C.uintptr_t) C.plait_status {
	return onTeam(handle, stream, func(ctx context.Context, t *team) error {
		need("counts", c)
		return moe.Count(ctx, t.Team, t.tensor(choices), moe.Counts{PerRank: t.tensor(&c.per_rank), PerExpert: t.tensor(&c.per_expert), InRank: t.tensor(&c.in_rank)})
	})
}

//export plaitExchangeNew
func plaitExchangeNew(handle C.plait_team, s *C.plait_spec, made *C.plait_exchange) C.plait_status {
	return report(func() error {
		t := findTeam(handle)
		return t.callTogether("make an exchange", func(ctx context.Context) error {
			need("exchange", made).id = 0
			spec := t.spec(need("spec", s))
			e, err := moe.New(ctx, t.Team, spec)
			if err == nil {
				made.id = newHandle(&exchange{owned: owned{t}, Exchange: e, fixed: spec.Fixed, topK: spec.TopK, maxTokens: spec.MaxTokens})
			}
			return err
		})
	})
}

func (t *team) spec(s *C.plait_spec) moe.Spec {
	spec := moe.Spec{
		Experts: int(s.experts), TopK: int(s.top_k), Hidden: int(s.hidden), MaxTokens: int(s.max_tokens), Layout: moe.Layout(s.layout),
		Align: int(s.align), Fixed: bool(s.fixed) || s.layout == C.PLAIT_PADDED, Capacity: int(s.capacity), Results: plait.DType(s.results),
		SMs: int(s.sms), Push: bool(s.push), Maskable: bool(s.maskable),
	}
	if spec.Experts > 0 && spec.Experts <= moe.MaxExperts {
		spec.Placement = ints(s.placement, spec.Experts)
	}
	if !spec.Fixed && spec.TopK > 0 {
		spec.MaxTokens = cmp.Or(spec.MaxTokens, moe.MaxChoices/t.Size()/spec.TopK)
	}
	return spec
}

//export plaitExchangeClose
func plaitExchangeClose(handle C.plait_exchange) C.plait_status {
	return report(func() error {
		e := find[*exchange]("exchange", handle.id)
		return e.close(handle.id, e.Close)
	})
}

// onExchange is an exported function that makes one call of an exchange.
func onExchange(op string, handle C.plait_exchange, stream C.uintptr_t, f func(context.Context, *exchange) error) C.plait_status {
	return report(func() error {
		e := find[*exchange]("exchange", handle.id)
		return e.team.queueTogether(op, stream, func(ctx context.Context) error { return f(ctx, e) })
	})
}

//export plaitRouteNew
func plaitRouteNew(handle C.plait_exchange, choices *C.plait_tensor, lasting C.bool, stream C.uintptr_t, made *C.plait_route, counts *C.int64_t) C.plait_status {
	return onExchange("route", handle, stream, func(ctx context.Context, e *exchange) (err error) {
		need("route", made).id = 0
		r := &route{owned: e.owned, exchange: e, turn: turn{choices: e.team.tensor(choices), lasting: bool(lasting)}}
		if e.fixed {
			err = e.seat(ctx, r)
		} else {
			r.Route, err = e.Route(ctx, r.choices)
		}
		if err != nil {
			return err
		}
		r.publish(made, counts)
		return nil
	})
}

//export plaitRouteSend
func plaitRouteSend(handle C.plait_exchange, choices *C.plait_tensor, stream C.uintptr_t) C.plait_status {
	return onExchange("route", handle, stream, func(ctx context.Context, e *exchange) error { return e.SendRoute(ctx, e.team.tensor(choices)) })
}

//export plaitRouteReceive
func plaitRouteReceive(handle C.plait_exchange, made *C.plait_route, counts *C.int64_t) C.plait_status {
	return report(func() error {
		need("route", made).id = 0
		e := find[*exchange]("exchange", handle.id)
		return e.team.call(func(ctx context.Context) (err error) {
			r := &route{owned: e.owned, exchange: e}
			if r.Route, err = e.ReceiveRoute(ctx); err == nil {
				r.publish(made, counts)
			}
			return err
		})
	})
}

// publish gives the program a new route's handle, and its counts if it wants them.
func (r *route) publish(made *C.plait_route, counts *C.int64_t) {
	if made.id = newHandle(r); counts != nil {
		out := unsafe.Slice((*int)(unsafe.Pointer(counts)), 1+len(r.FromRank)+len(r.PerExpert))
		out[0] = r.Rows
		copy(out[1+copy(out[1:], r.FromRank):], r.PerExpert)
	}
}

//export plaitRouteRelease
func plaitRouteRelease(handle C.plait_route) C.plait_status {
	return report(func() error {
		r := findRoute(handle)
		if r.sent.Load() { // without the handle, nothing could free its lane
			return fault.New("release a route", plait.ErrInvalid, "its last call is sent but not received").Advise("call plait_receive first")
		}
		if !handles.CompareAndDelete(handle.id, r) || r.exchange.fixed {
			return nil
		}
		for r.next = r.team.released.Load(); !r.team.released.CompareAndSwap(r.next, r); {
			r.next = r.team.released.Load()
		}
		return nil
	})
}

// freeRoutes needs mu.
func (t *team) freeRoutes() {
	for r := t.released.Swap(nil); r != nil; r = r.next {
		r.Release()
	}
}

//export plaitDispatch
func plaitDispatch(handle C.plait_exchange, along C.plait_route, c *C.plait_tokens, b *C.plait_batch, split C.bool, stream C.uintptr_t) C.plait_status {
	return onExchange("dispatch", handle, stream, func(ctx context.Context, e *exchange) error {
		r, tensor := e.findRoute(along), e.team.tensor
		tokens := moe.Tokens{
			Rows: tensor(&need("tokens", c).rows), Scales: tensor(&c.scales), Weights: tensor(&c.weights), Load: tensor(&c.load),
			Quantize: moe.Scaling(c.quantize), ColumnScales: bool(c.column_scales), Into: &e.into,
		}
		e.into = moe.Parts{
			Rows: tensor(&need("batch", b).rows), Scales: tensor(&b.scales), Experts: tensor(&b.experts), Weights: tensor(&b.weights),
			Origins: tensor(&b.origins), Groups: tensor(&b.groups), Filled: tensor(&b.filled),
		}
		if e.fixed || bool(split) {
			return e.dispatchInTurn(ctx, r, &tokens, bool(split))
		}
		batch, err := e.Dispatch(ctx, r.Route, tokens)
		batch.Release()
		return err
	})
}

//export plaitCombine
func plaitCombine(handle C.plait_exchange, along C.plait_route, c *C.plait_results, s *C.plait_sums, split C.bool, stream C.uintptr_t) C.plait_status {
	return onExchange("combine", handle, stream, func(ctx context.Context, e *exchange) error {
		r, tensor := e.findRoute(along), e.team.tensor
		results := moe.Results{
			Rows: tensor(&need("results", c).rows), Gradients: tensor(&c.gradients), Weights: tensor(&c.weights),
			Biases: [...]plait.Tensor{tensor(&c.biases[0]), tensor(&c.biases[1])},
		}
		sums := moe.Sums{Rows: tensor(&need("sums", s).rows), Gradients: tensor(&s.gradients)}
		if e.fixed || bool(split) {
			return e.combineInTurn(ctx, r, &results, &sums, bool(split))
		}
		return e.Combine(ctx, r.Route, results, sums)
	})
}

//export plaitReceive
func plaitReceive(along C.plait_route, stream C.uintptr_t) C.plait_status {
	return report(func() error {
		r := findRoute(along)
		return r.team.queue(stream, func(ctx context.Context) error {
			r.sent.Store(false)
			return r.exchange.Receive(ctx, r.Route)
		})
	})
}

//export plaitRouteResults
func plaitRouteResults(along C.plait_route, kind C.plait_type, data *unsafe.Pointer) C.plait_status {
	return report(func() error {
		r := findRoute(along)
		*need("data", data) = nil
		return r.team.call(func(ctx context.Context) error {
			results, err := r.exchange.Results(ctx, r.Route, plait.DType(kind))
			*data = results.Pointer()
			return err
		})
	})
}
