package faulttest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/collective"
	"github.com/plait-comm/plait/internal/collcheck"
	"github.com/plait-comm/plait/internal/dtype"
	"github.com/plait-comm/plait/internal/moecheck"
	"github.com/plait-comm/plait/moe"
)

// A phase is a kind of call.
type phase string

const (
	joining       phase = "join"
	allocating    phase = "allocate"
	dispatching   phase = "dispatch"
	combining     phase = "combine"
	fixedDispatch phase = "fixed dispatch"
	fixedCombine  phase = "fixed combine"
	collecting    phase = "collective"
	accessing     phase = "one-sided"
	splitting     phase = "split"
	closing       phase = "close"  // of a buffer, an exchange, a group or a team
	leaving       phase = "leave"  // World.Close
	shrinking     phase = "shrink" // no fault is aimed at it
)

// phases has the fewest calls of each phase that a rank makes in a job of one round.
var phases = []struct {
	phase
	calls int
}{
	{joining, 1}, {allocating, 9}, {dispatching, 4}, {combining, 2}, {fixedDispatch, 4}, {fixedCombine, 2},
	{collecting, 10}, {accessing, 8}, {splitting, 1}, {closing, 8}, {leaving, 1},
}

// A worker is one rank's seeded mix of calls. It checks the result of each that succeeds, before
// the next. Its errors are Plait's, or else tell of a wrong result.
type worker struct {
	world   *plait.World
	largest int                                    // about the most bytes in a tensor
	around  func(p phase, call func() error) error // makes each call
	random  *rand.Rand                             // draws the same on all ranks
	err     error                                  // the first, after which nothing is done
}

func plainly(_ phase, call func() error) error { return call() }

// call makes a call, and on a GPU waits for the work that it has queued on a team.
func (w *worker) call(ctx context.Context, p phase, team *plait.Team, call func() error) {
	w.do(func() error { return w.around(p, call) })
	if w.world.Device().GPU {
		w.do(func() error { return team.Sync(ctx) })
	}
}

func (w *worker) do(f func() error) {
	if w.err == nil {
		w.err = f()
	}
}

// size draws small sizes as often as large ones.
func (w *worker) size() int { return 1 + w.random.IntN(max(1, w.largest>>w.random.IntN(10))) }

// round goes once through all that a world does, and frees what it has made.
func (w *worker) round(ctx context.Context, seed uint64) error {
	w.random = rand.New(rand.NewPCG(seed, 1))
	parts := []func(context.Context){
		w.allocate, w.access, w.split,
		func(ctx context.Context) { w.exchange(ctx, false) },
		func(ctx context.Context) { w.exchange(ctx, true) },
		func(ctx context.Context) { w.collect(ctx, w.world.Team(), w.random.Uint64()) },
	}
	for _, i := range w.random.Perm(len(parts)) {
		if parts[i](ctx); w.err != nil {
			break
		}
	}
	return w.err
}

func (w *worker) alloc(ctx context.Context, team *plait.Team, size int) (b plait.Buffer) {
	w.call(ctx, allocating, team, func() (err error) { b, err = team.Alloc(ctx, size, 0); return err })
	return b
}

func (w *worker) expect(ctx context.Context, what string, m plait.Memory, want []byte) error {
	got := make([]byte, len(want))
	if err := w.world.Team().Copy(ctx, plait.HostMemory(got), m); err != nil || bytes.Equal(got, want) {
		return err
	}
	return fmt.Errorf("the %d bytes of %s are wrong", len(want), what)
}

// allocate makes the heap grow and shrink.
func (w *worker) allocate(ctx context.Context) {
	team, size := w.world.Team(), 2<<20+w.size()
	var local plait.Buffer
	symmetric := w.alloc(ctx, team, size)
	w.do(func() error {
		return w.expect(ctx, "a new buffer", symmetric.Slice(size-4096, size), make([]byte, 4096))
	})
	w.call(ctx, allocating, team, func() (err error) { local, err = team.AllocLocal(ctx, size, 0); return err })
	w.call(ctx, closing, team, func() error { return symmetric.Free(ctx) })
	w.do(func() error { return local.Free(ctx) })
	w.call(ctx, allocating, team, func() error { return team.Trim(ctx) })
}

// access passes bytes round a ring, and reads them back.
func (w *worker) access(ctx context.Context) {
	const signal, counter, data = 0, 8, 256
	team, size := w.world.Team(), w.size()
	rank, ranks := team.Rank(), team.Size()
	buffer := w.alloc(ctx, team, data+2*size)
	for turn := range 2 {
		step, seed, at := 1+w.random.IntN(ranks-1), w.random.Uint64(), data+turn*size
		next, previous := (rank+step)%ranks, (rank+ranks-step)%ranks
		c := collcheck.Case{Op: collcheck.Broadcast, Type: plait.Bytes, Rows: size, Cols: 1, Seed: seed}
		back, old := make([]byte, size), uint64(0)
		w.call(ctx, accessing, team, func() error {
			return team.PutSignal(ctx, next, buffer.At(at), plait.HostMemory(c.Src(rank)), buffer.At(signal+16*turn), plait.Set(1))
		})
		w.call(ctx, accessing, team, func() error {
			_, err := team.WaitUntil(ctx, previous, buffer.At(signal+16*turn), plait.Equal(1))
			return err
		})
		w.do(func() error { return w.expect(ctx, "a put", buffer.Slice(at, at+size), c.Src(previous)) })
		w.call(ctx, accessing, team, func() error { return team.Get(ctx, next, buffer.At(at), plait.HostMemory(back)) })
		w.call(ctx, accessing, team, func() (err error) {
			old, err = team.Atomic(ctx, next, buffer.At(counter), plait.Add(7))
			return err
		})
		if w.err == nil && (!bytes.Equal(back, c.Src(rank)) || old != uint64(7*turn)) {
			w.err = fmt.Errorf("a get of %d bytes is wrong, or an atomic's old value of %d", size, old)
		}
		w.call(ctx, collecting, team, func() error { return team.Barrier(ctx) })
	}
	w.call(ctx, closing, team, func() error { return buffer.Free(ctx) })
}

// split makes collective calls in two teams, or in each island.
func (w *worker) split(ctx context.Context) {
	all, seed, colors := w.world.Team(), w.random.Uint64(), w.random.Uint64()
	var team *plait.Team
	w.call(ctx, splitting, all, func() (err error) {
		if seed%4 == 0 {
			team, err = all.SplitIsland(ctx)
		} else {
			team, err = all.Split(ctx, int(colors>>(all.Rank()%64)&1), -all.Rank())
		}
		return err
	})
	if w.err == nil {
		w.collect(ctx, team, seed)
	}
	w.call(ctx, closing, all, func() error { return team.Close(ctx) })
}

// collect makes four collective calls. It has a seed of its own, since teams differ in what they draw.
func (w *worker) collect(ctx context.Context, team *plait.Team, seed uint64) {
	shared := w.random
	defer func() { w.random = shared }()
	w.random = rand.New(rand.NewPCG(seed, 2))

	var group *collective.Group
	w.call(ctx, allocating, team, func() (err error) { group, err = collective.New(ctx, team, collective.Options{SMs: 2}); return err })
	half := (w.largest + 4096) &^ 255
	buffer := w.alloc(ctx, team, 2*half)
	for range 4 {
		c := &collcheck.Case{
			Op: pick(w.random, collcheck.Ops...), Ranks: team.Size(), Type: pick(w.random, dtype.Reducible...), Cols: pick(w.random, 1, 8, 50),
			Reduction: pick(w.random, collective.Sum, collective.Max), Root: w.random.IntN(team.Size()), Seed: w.random.Uint64(),
		}
		c.Rows = w.size() / (c.Cols * c.Type.Size())
		if c.Op == collcheck.AllToAll {
			c.Rows -= c.Rows % c.Ranks
		}
		ordinary := w.random.IntN(3) == 0 && !w.world.Device().GPU
		if w.err != nil {
			return
		}
		call, memory := c.On(team), buffer.Memory
		if ordinary {
			memory = plait.HostMemory(make([]uint64, half/4))
		}
		call.Dst.Memory, call.Src.Memory = memory.Slice(0, half), memory.Slice(half, 2*half)
		w.do(func() error { return call.Load(ctx) })
		w.call(ctx, collecting, team, func() error { return call.Run(ctx, group) })
		w.do(func() error { return call.Check(ctx) })
	}
	w.call(ctx, closing, team, func() error { return group.Close(ctx) })
	w.call(ctx, closing, team, func() error { return buffer.Free(ctx) })
}

func pick[T any](random *rand.Rand, values ...T) T { return values[random.IntN(len(values))] }

func (w *worker) drawLayer(fixed bool) *moecheck.Case {
	random, ranks := w.random, w.world.Team().Size()
	spec := moe.Spec{
		Experts: ranks * pick(random, 2, 3), TopK: pick(random, 1, 2, 4), Hidden: pick(random, 128, 520, 2048), SMs: 2,
		Layout: pick(random, moe.ByRank, moe.ByExpert), Push: random.IntN(4) == 0,
	}
	spec.MaxTokens = 1 + w.size()/(2*spec.Hidden*spec.TopK)
	if spec.Fixed = fixed; fixed {
		spec.Layout, spec.MaxTokens = pick(random, spec.Layout, moe.Padded), min(spec.MaxTokens, 32)
	}
	c := &moecheck.Case{
		Seed: random.Uint64(), Spec: spec, Index: plait.Int32, Rows: moecheck.Format{Type: plait.BF16, Cols: spec.Hidden},
		Quantize: pick(random, 0, 0, moe.ScalePlain), Weights: true, Results: plait.BF16, Weighted: spec.Layout != moe.ByRank,
	}
	w.drawRouting(c)
	return c
}

// drawRouting draws each rank's choices, and how it makes its calls.
func (w *worker) drawRouting(c *moecheck.Case) {
	random, spec, fixed := w.random, c.Spec, c.Spec.Fixed
	c.Choices, c.Ordinary, c.InPlace, c.Split = nil, nil, nil, nil
	for range w.world.Team().Size() {
		c.Choices = append(c.Choices, moecheck.Skewed(random, pick(random, spec.MaxTokens, random.IntN(spec.MaxTokens+1)), spec.Experts, spec.TopK))
		// Freeing a GPU's ordinary memory would wait for the kernels of the other ranks.
		c.Ordinary = append(c.Ordinary, random.IntN(4) == 0 && !w.world.Device().GPU)
		c.InPlace, c.Split = append(c.InPlace, random.IntN(2) == 0 && fixed), append(c.Split, random.IntN(2) == 0 && fixed)
	}
}

// exchange makes an exchange, and dispatches and combines two layers, so that the second cannot pass on
// what the first has left.
func (w *worker) exchange(ctx context.Context, fixed bool) {
	team, first, dispatch, combine := w.world.Team(), w.drawLayer(fixed), dispatching, combining
	if fixed {
		dispatch, combine = fixedDispatch, fixedCombine
	}
	second := *first
	second.Seed++
	var ex *moe.Exchange
	w.call(ctx, allocating, team, func() (err error) { ex, err = moe.New(ctx, team, first.Spec); return err })
	for _, c := range []*moecheck.Case{first, &second} {
		var (
			layer *moecheck.Layer
			route moe.Route
			batch moe.Batch
		)
		w.do(func() (err error) { layer, err = moecheck.NewLayer(ctx, w.world, moecheck.NewReference(c)); return err })
		w.call(ctx, dispatch, team, func() (err error) { route, err = ex.Route(ctx, layer.Choices); return err })
		w.call(ctx, dispatch, team, func() (err error) { batch, err = layer.Dispatch(ctx, ex, route, nil); return err })
		w.do(func() error { return errors.Join(layer.CheckRoute(ctx, route), layer.CheckBatch(ctx, batch)) })
		w.call(ctx, combine, team, func() error { return layer.Combine(ctx, ex, route, nil) })
		w.do(func() error { return layer.CheckSums(ctx) })
		w.do(func() error { batch.Release(); route.Release(); return layer.Close(ctx) })
	}
	w.call(ctx, closing, team, func() error { return ex.Close(ctx) })
}
