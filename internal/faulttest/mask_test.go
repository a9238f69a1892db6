package faulttest

import (
	"context"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/moecheck"
	"github.com/plait-comm/plait/moe"
)

func TestMaskedFaults(t *testing.T) { makeFaults(t, 7, drawMaskedFault) }

const decodeSteps = 12

// drawMaskedFault leaves steps for after the fault. It spares the first, during which a peer may still be in moe.New.
func drawMaskedFault(seed uint64) *fault {
	f, random := drawFault(seed, 6, cut, overslept, killed, paused, lossy, killed, stopped), rand.New(rand.NewPCG(seed, 4))
	f.Maskable, f.Phase, f.Call = true, pick(random, fixedDispatch, fixedCombine), 1+random.IntN(4)
	f.Delay, f.Timeout = between(random, 2*time.Microsecond, time.Millisecond), longTimeout
	if f.Large = seed%8 == 7; f.silent() && f.Large {
		f.Timeout = shortTimeout
	} else if f.silent() {
		f.Timeout = shortTimeout / 2 // a cut costs one to mask, one to shrink and one to close
	}
	if f.Kind == overslept {
		f.Lasts = between(random, 10*time.Microsecond, 20*time.Millisecond)
	}
	return f
}

// served is what an outcome has besides, if the job is maskable.
type served struct {
	Masked            []int
	MaskedAt, Decoded time.Time // when the mask last grew, and the last step ended
	MaskedNext        []int     // in the next world
	Shrunk            []int     // the former ranks of the next world
}

// serve decodes through the fault, shrinks the world, and decodes in the next.
func (f *fault) serve(ctx context.Context, w *worker, s *served) error {
	old := w.world
	pids, err := old.Team().Share(ctx, []byte(strconv.Itoa(os.Getpid())))
	if err != nil {
		return err
	}
	victim, err := strconv.Atoi(string(pids[f.Victim]))
	must(err)
	w.random = rand.New(rand.NewPCG(f.Seed, 1))
	w.decode(ctx, decodeSteps, f.Large, func(masked []int) {
		if slices.Equal(masked, s.Masked) {
			return
		}
		if s.Masked, s.MaskedAt = masked, time.Now(); f.Kind == overslept {
			time.AfterFunc(f.Lasts, func() { _ = unix.Kill(victim, unix.SIGCONT) })
		}
	})
	s.Decoded = time.Now()
	w.call(ctx, shrinking, old.Team(), func() error {
		next, err := old.Shrink(ctx)
		if err != nil {
			return err
		}
		w.world, s.Shrunk = next, next.FormerRanks()
		return old.Close()
	})
	w.decode(ctx, 2, false, func(masked []int) { s.MaskedNext = masked })
	return w.err
}

// decode makes a maskable exchange, and steps with new routing each. It tells of the mask after each call.
func (w *worker) decode(ctx context.Context, steps int, large bool, tell func(masked []int)) {
	team, first := w.world.Team(), w.drawLayer(true)
	first.Spec.Maskable, first.Spec.TopK = true, min(first.Spec.TopK, first.Spec.Experts)
	if large {
		first.Spec.MaxTokens, first.Spec.Hidden, first.Rows.Cols = 128, 7168, 7168
	}
	var (
		ex    *moe.Exchange
		route moe.Route
	)
	w.call(ctx, allocating, team, func() (err error) { ex, err = moe.New(ctx, team, first.Spec); return err })
	for range steps {
		w.do(func() error {
			c := *first
			c.Seed = w.random.Uint64()
			w.drawRouting(&c)
			c.Ordinary = slices.Repeat([]bool{true}, team.Size()) // a failed world allocates nothing
			layer, err := moecheck.NewLayer(ctx, w.world, moecheck.NewReference(&c))
			if err != nil {
				return err
			}
			last := route // is held meanwhile, so steps take the lanes in turn
			if route, err = ex.Route(ctx, layer.Choices); err != nil {
				return err
			}
			last.Release()
			var batch moe.Batch
			err = w.around(fixedDispatch, func() (err error) { batch, err = layer.Dispatch(ctx, ex, route, nil); return err })
			defer batch.Release()
			tell(ex.Masked())
			if err := layer.CheckMaskedDispatch(ctx, ex, route, batch, err); err != nil {
				return err
			}
			err = w.around(fixedCombine, func() error { return layer.Combine(ctx, ex, route, nil) })
			tell(ex.Masked())
			return layer.CheckMaskedCombine(ctx, ex, err)
		})
	}
}

// judgeMasked is the part of judge for a maskable job.
func (f *fault) judgeMasked(rank int, r result, want func(kept bool, format string, args ...any)) {
	o := r.outcomes[rank]
	var lost, kept []int
	if !f.Kind.harmless() && f.Kind != overslept {
		lost = f.lostTo(rank)
	}
	for peer := range f.Ranks {
		if !slices.Contains(lost, peer) {
			kept = append(kept, peer)
		}
	}
	if f.Kind != overslept {
		want(slices.Equal(o.Masked, lost), "it has masked %v, and lost %v", o.Masked, lost)
	} else if rank != f.Victim { // it may wake in time for some
		peer := r.outcomes[f.Victim]
		want(o.Masked == nil || slices.Equal(o.Masked, f.lostTo(rank)), "it has masked %v, and only rank %d slept", o.Masked, f.Victim)
		want(peer == nil || slices.Contains(peer.Masked, rank) == (o.Masked != nil), "its mask and the victim's are not mutual")
	}
	want(f.Kind.harmless() || o.Decoded.Sub(r.struck) < f.limit()+loaded, "its steps ended %v after the fault", o.Decoded.Sub(r.struck))
	if majority := 2*len(kept) > f.Ranks || 2*len(kept) == f.Ranks && kept[0] == 0; f.Kind != killed && !majority {
		want(o.Phase == shrinking && o.Kind == plait.ErrTimeout.Error(), "it is in a minority, and Shrink did not time out")
		return
	}
	want(o.Error == "", "it failed")
	want(o.MaskedNext == nil, "it has masked %v in the next world", o.MaskedNext)
	want(slices.Equal(o.Shrunk, kept), "it has shrunk to %v, want %v", o.Shrunk, kept)
}
