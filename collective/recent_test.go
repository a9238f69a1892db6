package collective_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/collective"
	"github.com/plait-comm/plait/internal/collcheck"
	"github.com/plait-comm/plait/internal/ranktest"
)

// Each call differs from the last in one way at most, besides its data and its memory.
func TestCallsThatResembleRecentOnesConform(t *testing.T) {
	for _, ranks := range []int{1, 2, 3} {
		onHost.Run(t, ranks, func(ctx context.Context, world *plait.World) error {
			return withBench(ctx, world, world.Team(), collective.Options{}, 4<<10, func(b *bench) (err error) {
				random := rand.New(rand.NewPCG(1, 2))
				next := collcheck.Case{Op: collcheck.AllReduce, Ranks: ranks, Type: plait.Float32, Rows: 6, Cols: 2, Reduction: collective.Sum}
				for ; next.Seed < 2000 && err == nil; next.Seed++ {
					switch either := random.IntN(2); random.IntN(10) {
					case 0:
						next.Op = collcheck.Ops[random.IntN(len(collcheck.Ops))]
					case 1:
						next.Type = []plait.DType{plait.Float32, plait.Int32}[either]
					case 2:
						next.Rows = 6 + either
					case 3:
						next.Cols = 2 + either
					case 4:
						next.Reduction = []collective.Reduction{collective.Sum, collective.Max}[either]
					case 5:
						next.Root = random.IntN(ranks)
					}
					c := next
					if (c.Op == collcheck.AllGather || c.Op == collcheck.ReduceScatter) && random.IntN(3) == 0 {
						c.Counts = collective.ShardRows(c.Rows, ranks)
						if ranks > 1 { // the last of three ranks sees only the counts change
							c.Counts[0], c.Counts[1] = c.Counts[0]-1, c.Counts[1]+1
						}
					}
					err = b.verify(ctx, &c)
				}
				return err
			})
		})
	}
}

func TestBadCallsThatResembleRecentOnesAreRefused(t *testing.T) {
	onHost.Run(t, 2, onRig(func(ctx context.Context, r *rig) error {
		at := func(offset int) plait.Tensor { return floats(r.a.Slice(offset, offset+32), 8) }
		x, y, sum := at(0), at(64), collective.Sum
		elsewhere := floats(plait.GPUMemory(uintptr(y.Pointer()), 32), 8)
		for _, bad := range []struct {
			says     string
			dst, src plait.Tensor
		}{
			{"dst has type int32", x.Tensor(plait.Int32, 8, 1), y},
			{"dst is 7 x 1", floats(x.Memory, 7), y},
			{"dst is 8 x 2", x.Tensor(plait.Float32, 8, 2), y},
			{"must be 7 x 1", x, floats(y.Memory, 7)},
			{"dst has 16 bytes", floats(x.Slice(0, 16), 8), y},
			{"src has 16 bytes", x, floats(y.Slice(0, 16), 8)},
			{"dst is at", at(2), y},
			{"src is at", x, at(66)},
			{"dst is in GPU memory", elsewhere, x},
			{"src is in GPU memory", x, elsewhere},
			{"is not in place", x, at(8)},
			{"is not in place", at(8), x},
		} {
			if err := errors.Join(r.AllReduce(ctx, x, y, sum), r.AllReduce(ctx, x, x, sum)); err != nil {
				return err
			}
			ranktest.Want(t, r.AllReduce(ctx, bad.dst, bad.src, sum), plait.ErrInvalid, bad.says)
		}
		err := r.AllToAll(ctx, x, y, nil, nil)
		ranktest.Want(t, r.AllToAll(ctx, x, y, []int{4, 4}, nil), plait.ErrInvalid, "only one of")
		ranktest.Want(t, r.AllToAll(ctx, x, y, nil, []int{4, 4}), plait.ErrInvalid, "only one of")
		return err
	}))
}

// Rank 1's second call is of another form, so the ranks agree only if rank 0's is cut anew.
func TestACallBesideWorkIsNotRepeatedAsAPlainOne(t *testing.T) {
	onHost.Run(t, 2, onOverlap(func(ctx context.Context, r *rig, o *collective.Overlap) error {
		x, y := floats(r.a, 16), floats(r.b, 8)
		return errors.Join(o.AllGatherBeside(ctx, x, y, nil, noWork),
			r.AllGather(ctx, x, pick(r, y, floats(y.Slice(0, 32), 8)), nil))
	}))
}
