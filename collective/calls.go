package collective

import (
	"context"
	"math"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/check"
	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/dtype"
)

// Reduction is a way to combine the ranks' elements. It takes BF16, FP16, Float32,
// Float64, Int32 and Int64.
//
// Elements are taken in rank order, 16-bit floats as float32, and the result is rounded
// once. So it has the same bits on every rank and device, whatever the tensor's size.
// Integers wrap, and their mean is rounded towards zero. Min and Max put -0 below +0, and
// give NaN if any element is.
//
// A team that spans islands reduces each island like that, and then the islands' rounded
// results. A Mean of floats scales its terms down first, so that those cannot overflow.
type Reduction = dtype.Reduction

// The reductions.
const (
	Sum  = dtype.Sum
	Mean = dtype.Mean
	Min  = dtype.Min
	Max  = dtype.Max
)

// MaxRows is the most rows in a tensor that is cut into shards.
const MaxRows = math.MaxUint32

// Shard returns a rank's rows when a call is given no counts: the first ranks have one
// more than the rest, if they cannot be equal.
func Shard(rows, ranks, rank int) (begin, end int) {
	each, rest := rows/ranks, rows%ranks
	return rank*each + min(rank, rest), (rank+1)*each + min(rank+1, rest)
}

// ShardRows returns how many rows [Shard] gives each rank.
func ShardRows(rows, ranks int) []int {
	counts := make([]int, ranks)
	for rank := range counts {
		begin, end := Shard(rows, ranks, rank)
		counts[rank] = end - begin
	}
	return counts
}

var anyType = []plait.DType{plait.BF16, plait.FP16, plait.Float32, plait.Float64, plait.FP8, plait.Int32, plait.Int64, plait.Bytes}

// AllReduce gives every rank the reduction of all ranks' src. dst has the shape and
// type of src, and may be src.
func (g *Group) AllReduce(ctx context.Context, dst, src plait.Tensor, r Reduction) error {
	c := call{op: device.OpAllReduce, dst: &dst, src: &src, reduction: r}
	return g.do(ctx, &c)
}

// ReduceScatter gives each rank its shard of the reduction of all ranks' src. rows has
// the rows of each rank's shard, the same on all ranks, or is nil for those of [Shard].
// dst may be this rank's shard of src.
func (g *Group) ReduceScatter(ctx context.Context, dst, src plait.Tensor, r Reduction, rows []int) error {
	c := call{op: device.OpReduceScatter, dst: &dst, src: &src, reduction: r, sends: rows}
	return g.do(ctx, &c)
}

// AllGather gives every rank the src of all, one after the other. rows is as for
// [Group.ReduceScatter]. src may be this rank's shard of dst.
func (g *Group) AllGather(ctx context.Context, dst, src plait.Tensor, rows []int) error {
	c := call{op: device.OpAllGather, dst: &dst, src: &src, receives: rows}
	return g.do(ctx, &c)
}

// AllToAll sends each rank the next sends[rank] rows of src, and fills dst with
// receives[rank] rows from each. With nil for both on all ranks, src has one shape
// everywhere and is cut by [Shard], which is faster for small tensors. dst may be src if
// this rank sends each rank as much as it receives from it.
func (g *Group) AllToAll(ctx context.Context, dst, src plait.Tensor, sends, receives []int) error {
	c := call{op: device.OpAllToAll, dst: &dst, src: &src, sends: sends, receives: receives}
	return g.do(ctx, &c)
}

// Broadcast gives every rank the root's data.
func (g *Group) Broadcast(ctx context.Context, data plait.Tensor, root int) error {
	c := call{op: device.OpBroadcast, dst: &data, src: &data, root: root}
	return g.do(ctx, &c)
}

// A call is the arguments of any collective.
type call struct {
	op              device.Op
	dst, src        *plait.Tensor
	reduction       Reduction
	root            int
	sends, receives []int

	beside bool        // other work
	agreed device.Call // set by cut
}

func (g *Group) do(ctx context.Context, c *call) error {
	op := c.op.String()
	if err := g.enter(ctx, op); err != nil {
		return err
	}
	defer g.team.Leave()
	if k := g.recent.find(c); k != nil {
		return g.start(ctx, c, k, &k.Operands, 1)
	}
	if err := g.cut(c); err != nil {
		return g.team.Refuse(ctx, op, err)
	}
	return g.run(ctx, c)
}

// cut checks a call, and cuts its tensors into parts. What it reads of a plain call belongs in a form.
func (g *Group) cut(c *call) error {
	k, ranks, rank := &g.large, g.team.Size(), g.team.Rank()
	v := check.Call{Team: g.team, Op: c.op.String()}
	src, dst, name, types := c.src, c.dst, "src", anyType
	switch c.op {
	case device.OpAllReduce, device.OpReduceScatter:
		if types = dtype.Reducible; c.reduction < Sum || c.reduction > Max {
			v.Refuse("%v is none of Sum, Mean, Min and Max", c.reduction)
		}
	case device.OpBroadcast:
		if name = "data"; c.root < 0 || c.root >= ranks {
			v.Refuse("the root is %d, in a team of %d", c.root, ranks)
		}
	}
	v.Tensor(name, src, src.Rows, src.Cols, types...)
	if v.Err != nil {
		return v.Err
	}

	sends, receives := g.sends, g.receives
	k.Stride, k.Limit = int64(check.RowBytes(src)), math.MaxInt64
	agreed := &c.agreed
	agreed.Op, agreed.Exchange, agreed.Route = c.op, g.id, int32(c.reduction)+int32(c.root)
	if agreed.Type, agreed.Elements = src.Type, int64(src.Rows*src.Cols); c.beside {
		agreed.Weights = 1
	}
	rows, inPlace := src.Rows, dst.Pointer() == src.Pointer()
	switch c.op {
	case device.OpAllReduce, device.OpBroadcast:
		// Whole lines, so that no two ranks write to one.
		k.Limit = int64(check.Bytes(src))
		k.Stride = int64(roundUp(ceilDiv(int(k.Limit), ranks), line))
		for part := range sends {
			sends[part], receives[part] = uint32(part), uint32(part)
		}
		if c.op == device.OpBroadcast && rank == c.root {
			clear(receives)
		} else if c.op == device.OpBroadcast {
			clear(sends)
		}
	case device.OpReduceScatter:
		agreed.Shards = cutRows(&v, sends, "src", src, "rows", c.sends)
		rows, inPlace = keepOwn(receives, sends, rank), offsetIn(src, dst) == int64(sends[rank])*k.Stride
	case device.OpAllGather:
		agreed.Shards, agreed.Elements = cutRows(&v, receives, "dst", dst, "rows", c.receives), int64(dst.Rows*dst.Cols)
		v.Tensor("src", src, keepOwn(sends, receives, rank), src.Cols, src.Type)
		rows, inPlace = dst.Rows, offsetIn(dst, src) == int64(receives[rank])*k.Stride
	case device.OpAllToAll:
		agreed.Shards = cutRows(&v, sends, "src", src, "sends", c.sends)
		switch {
		case (c.sends == nil) != (c.receives == nil):
			v.Refuse("only one of sends and receives is nil")
		case c.sends != nil:
			cutRows(&v, receives, "dst", dst, "receives", c.receives)
			rows, agreed.Elements, agreed.Shards = dst.Rows, -1, 0
		default:
			whole := plait.Tensor{Rows: ranks * int(sends[rank+1]-sends[rank])}
			rows = whole.Rows
			cutRows(&v, receives, "dst", &whole, "", nil)
		}
		for part := range sends {
			inPlace = inPlace && sends[part] == receives[part]
		}
	}
	if dst != src {
		v.Tensor("dst", dst, rows, src.Cols, src.Type)
	}
	if !inPlace && check.Overlap(dst, src) {
		v.Refuse("dst overlaps src, but is not in place")
	}
	return v.Err
}

// cutRows sets where each rank's rows of a tensor begin, and where the last end. It
// returns a digest of that, which is 0 for equal shards.
func cutRows(v *check.Call, cuts []uint32, name string, t *plait.Tensor, countsName string, counts []int) (digest uint64) {
	ranks := len(cuts) - 1
	if t.Rows < 0 || t.Rows > MaxRows {
		v.Refuse("%s has %d rows, and may have up to %d", name, t.Rows, MaxRows)
		return 0
	}
	if counts != nil && len(counts) != ranks {
		v.Refuse("%s has %d counts, for %d ranks", countsName, len(counts), ranks)
		return 0
	}
	each, rest := int(uint32(t.Rows)/uint32(ranks)), int(uint32(t.Rows)%uint32(ranks))
	total, equal := 0, true
	cuts[0] = 0
	for rank := range ranks {
		count := each
		if counts != nil {
			count = counts[rank]
		} else if rank < rest {
			count++
		}
		if count < 0 || count > MaxRows {
			v.Refuse("%s[%d] is %d", countsName, rank, count)
			return 0
		}
		total += count
		cuts[rank+1], equal = uint32(total), equal && count == each
		digest = device.Mix(digest, uint64(count*t.Cols))
	}
	if total != t.Rows {
		v.Refuse("%s add up to %d, and %s has %d rows", countsName, total, name, t.Rows)
	}
	if equal || t.Cols == 0 {
		return 0
	}
	return digest
}

// keepOwn cuts a tensor that has only this rank's part of another, and returns its rows.
func keepOwn(own, whole []uint32, rank int) int {
	rows := whole[rank+1] - whole[rank]
	clear(own[:rank+1])
	for part := range own[rank+1:] {
		own[rank+1+part] = rows
	}
	return int(rows)
}

func offsetIn(whole, part *plait.Tensor) int64 {
	return int64(uintptr(part.Pointer()) - uintptr(whole.Pointer()))
}
