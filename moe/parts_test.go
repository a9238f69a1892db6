package moe_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"testing"
	"weak"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/moecheck"
	"github.com/plait-comm/plait/internal/ranktest"
	"github.com/plait-comm/plait/internal/sys/libcuda"
	"github.com/plait-comm/plait/internal/testenv"
	"github.com/plait-comm/plait/moe"
)

// inOneIslandAndTwo runs a test on every device, and across islands over tcp.
func inOneIslandAndTwo(t *testing.T, test func(t *testing.T, d ranktest.Device)) {
	ranktest.OnDevices(t, test)
	t.Run("tcp", func(t *testing.T) { test(t, overTCP()) })
	ranktest.OnGPUsAcrossIslands(t, test)
}

func onHost() ranktest.Device { return ranktest.Device{Config: plait.Config{Device: "host"}} }

// partsCases have a rank that gives all parts, one that gives some, and one that gives none.
func partsCases(d ranktest.Device) (refs []*moecheck.Reference) {
	var cases []*moecheck.Case
	for i, layout := range layouts {
		c := fixedCase(uint64(i), layout, 5, 0, 3)
		c.Spec.MaxTokens, c.Quantize, c.ColumnScales = 5, moe.ScalePlain, layout != moe.ByRank
		c.Ordinary, c.Split, c.InPlace = all(2), []bool{layout != moe.ByExpert}, []bool{layout == moe.Padded}
		if layout == moe.ByExpert {
			c.Spec.Align = 4
		}
		if cases = append(cases, c); layout != moe.Padded {
			c = smallCase(uint64(i), layout, 5, 9, 3)
			c.Quantize, c.InPlace, c.Ordinary = moe.ScalePlain, all(2), []bool{layout == moe.ByRank, layout == moe.ByExpert}
			cases = append(cases, c)
		}
	}
	for seed := uint64(0); seed < 6 && !d.Fake; seed++ {
		cases = append(cases, randomCase(seed, 3, 2, 20_000), randomFixedCase(seed, 3, 2, 20_000))
	}
	random := rand.New(rand.NewPCG(1, 2))
	for _, c := range cases {
		c.Into = []int{moecheck.AllParts, random.IntN(moecheck.AllParts)}
		refs = append(refs, moecheck.NewReference(c))
	}
	return refs
}

func TestGivenParts(t *testing.T) {
	inOneIslandAndTwo(t, func(t *testing.T, d ranktest.Device) { d.Run(t, 3, verifyAll(partsCases(d)...)) })
}

// A graph dispatches into ordinary memory, and combines from there and then from the lane's results.
func TestGivenPartsAndResultsInAGraph(t *testing.T) {
	inOneIslandAndTwo(t, func(t *testing.T, d ranktest.Device) {
		c := fixedCase(1, moe.ByRank, 5, 3)
		c.Spec.MaxTokens, c.Ordinary, c.Into = 5, all(2), []int{moecheck.AllParts, moecheck.AllParts}
		ref := moecheck.NewReference(c)
		d.Run(t, 2, func(ctx context.Context, world *plait.World) error {
			return withLayer(ctx, world, ref, func(ex *moe.Exchange, l *moecheck.Layer) error { return replayParts(ctx, world, ex, l) })
		})
	})
}

func replayParts(ctx context.Context, world *plait.World, ex *moe.Exchange, l *moecheck.Layer) error {
	team := world.Team()
	route, err := ex.Route(ctx, l.Choices)
	if err != nil {
		return err
	}
	defer route.Release()
	for _, fromLane := range []bool{false, true} {
		var batch moe.Batch
		graph, err := moecheck.Capture(world, libcuda.CaptureThreadLocal, func() (err error) {
			batch, err = ex.Dispatch(ctx, route, l.Tokens)
			if l.Results.Rows = batch.Rows; err == nil && fromLane {
				l.Results.Rows, err = ex.Results(ctx, route, plait.BF16)
			}
			if err != nil {
				return err
			}
			return errors.Join(team.Copy(ctx, l.Results.Rows.Memory, l.Computed.Memory), ex.Combine(ctx, route, l.Results, l.Sums))
		})
		if err != nil {
			return err
		}
		_, errShare := team.Share(ctx, nil)
		if err := errors.Join(errShare, team.Copy(ctx, l.Sums.Rows.Memory, l.Tokens.Rows.Memory), graph.Replay(),
			l.CheckRoute(ctx, route), l.CheckSums(ctx), graph.Close()); err != nil {
			return err
		}
		if fromLane {
			if err := l.CheckBatch(ctx, batch); err != nil {
				return err
			}
		}
	}
	l.Tokens.Results = plait.BF16
	batch, err := ex.Dispatch(ctx, route, l.Tokens)
	if err == nil && batch.Results != l.Results.Rows {
		return fmt.Errorf("Batch.Results is %v, and Results gave %v", batch.Results, l.Results.Rows)
	}
	return err
}

func TestGivenPartsTakeNoMemory(t *testing.T) {
	for _, c := range []*moecheck.Case{smallCase(1, moe.ByExpert, 9), fixedCase(1, moe.ByRank, 9)} {
		c.Into = []int{moecheck.AllParts}
		onHost().Run(t, 1, onLayer(c, func(ctx context.Context, team *plait.Team, ex *moe.Exchange, l *moecheck.Layer) error {
			route, err := ex.Route(ctx, l.Choices)
			if err != nil {
				return err
			}
			defer route.Release()
			before, _ := team.HeapUsage()
			allocations := testing.AllocsPerRun(100, func() {
				_, errDispatch := ex.Dispatch(ctx, route, l.Tokens)
				err = errors.Join(err, errDispatch)
			})
			if after, _ := team.HeapUsage(); after != before || allocations != 0 && !testenv.Race() {
				t.Errorf("dispatches took %d bytes of the heap, and made %v allocations each", after-before, allocations)
			}
			return err
		}))
	}
}

func TestGivenPartsLiveUntilReceive(t *testing.T) {
	onHost().Run(t, 1, onLayer(fixedCase(1, moe.ByRank, 9), func(ctx context.Context, _ *plait.Team, ex *moe.Exchange, l *moecheck.Layer) error {
		route, err := ex.Route(ctx, l.Choices)
		if err != nil {
			return err
		}
		origins := make([]int32, 2*route.Rows)
		alive := weak.Make(&origins[0])
		l.Tokens.Into = &moe.Parts{Origins: plait.HostMemory(origins).Tensor(plait.Int32, route.Rows, 2)}
		_, err = ex.SendDispatch(ctx, route, l.Tokens)
		*l.Tokens.Into = moe.Parts{}
		if runtime.GC(); alive.Value() == nil {
			return errors.New("the part was collected before Receive")
		}
		return errors.Join(err, ex.Receive(ctx, route))
	}))
}

func TestBadParts(t *testing.T) {
	outside := plait.HostMemory(make([]uint64, 1<<16))
	for _, c := range []*moecheck.Case{smallCase(1, moe.ByExpert, 9), fixedCase(1, moe.Padded, 9)} {
		c.Into, c.Quantize = []int{moecheck.AllParts}, moe.ScalePlain
		onHost().Run(t, 1, onLayer(c, func(ctx context.Context, team *plait.Team, ex *moe.Exchange, l *moecheck.Layer) error {
			route, err := ex.Route(ctx, l.Choices)
			if err != nil {
				return err
			}
			refuse := func(says string, change func(*moe.Tokens, *moe.Parts)) {
				tokens, parts := l.Tokens, *l.Tokens.Into
				tokens.Into = &parts
				change(&tokens, &parts)
				_, err := ex.Dispatch(ctx, route, tokens)
				ranktest.Want(t, err, plait.ErrInvalid, says)
			}
			refuse("Into.Rows has type bf16", func(_ *moe.Tokens, p *moe.Parts) { p.Rows.Type = plait.BF16 })
			refuse("Into.Scales is 1 x 2", func(_ *moe.Tokens, p *moe.Parts) { p.Scales.Rows = 1 })
			refuse("Into.Origins has 8 bytes", func(_ *moe.Tokens, p *moe.Parts) { p.Origins.Memory = p.Origins.Slice(0, 8) })
			refuse("a multiple of 16", func(_ *moe.Tokens, p *moe.Parts) { p.Origins.Memory = p.Rows.Slice(8, p.Rows.Len()) })
			refuse("Into.Weights overlaps Into.Rows", func(_ *moe.Tokens, p *moe.Parts) { p.Weights.Memory = p.Rows.Memory })
			refuse("Into.Rows overlaps Tokens.Weights", func(k *moe.Tokens, p *moe.Parts) { k.Weights.Memory = p.Rows.Memory })
			refuse("Into.Weights is given, but", func(k *moe.Tokens, _ *moe.Parts) { k.Weights = plait.Tensor{} })

			tokens := l.Tokens
			tokens.Into = nil
			earlier, err := ex.Dispatch(ctx, route, tokens)
			earlier.Release()
			refuse("Into.Rows overlaps the parts that are not given", func(_ *moe.Tokens, p *moe.Parts) { *p = moe.Parts{Rows: earlier.Rows} })

			_, errType := ex.Results(ctx, route, plait.Float32)
			if c.Fixed() {
				refuse("Into.Experts is given, but", func(_ *moe.Tokens, p *moe.Parts) { p.Experts = p.Weights })
				refuse("Into.Filled is given, but", func(_ *moe.Tokens, p *moe.Parts) { p.Filled = outside.Tensor(plait.Int32, 1, 1) })
				refuse("Into.Groups overlaps the choices", func(_ *moe.Tokens, p *moe.Parts) { p.Groups.Memory = l.Choices.Memory })
				ranktest.Want(t, errType, plait.ErrInvalid, "wider than the bf16 of Spec.Results")
			} else {
				freed, errFreed := team.AllocLocal(ctx, 1<<28, 0)
				err = errors.Join(err, errFreed, freed.Free(ctx), team.Trim(ctx))
				refuse("that has been freed", func(_ *moe.Tokens, p *moe.Parts) { p.Rows.Memory = freed.Slice(1<<27, 1<<28) })
				refuse("Into.Groups needs Spec.Fixed", func(_ *moe.Tokens, p *moe.Parts) { p.Groups = route.Groups })
				ranktest.Want(t, errType, plait.ErrInvalid, "only a fixed exchange")
			}
			route.Release()
			_, errReleased := ex.Results(ctx, route, plait.BF16)
			ranktest.Want(t, errReleased, plait.ErrInvalid)
			return errors.Join(err, l.Verify(ctx, ex))
		}))
	}
}
