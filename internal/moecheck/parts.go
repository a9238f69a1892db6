package moecheck

import (
	"bytes"
	"context"
	"fmt"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/moe"
)

// AllParts in Case.Into gives every part that a dispatch has.
const AllParts = 1<<7 - 1

// parts returns the parts that the rank gives, or nil. They are no better aligned than they must be.
func (l *Layer) parts(ctx context.Context) (p *moe.Parts, err error) {
	ref, rank := l.ref, l.team.Rank()
	if rank >= len(ref.Into) {
		return nil, nil
	}
	given := ref.Into[rank]
	next := func(exists bool, f Format, rows, align int) (t plait.Tensor) {
		if given&1 != 0 && exists && f.Type != 0 && err == nil {
			blank := bytes.Repeat([]byte{guardValue}, f.RowBytes())
			t, err = l.upload(ctx, f, rows, align, holds(ref.Ordinary, rank), func(int, int) []byte { return blank })
		}
		given >>= 1
		return t
	}
	count, padded := len(ref.batches[rank]), ref.Spec.Layout == moe.Padded
	rows, scales := ref.Arriving()
	scaleRows, groupRows := count, 2
	if ref.ColumnScales {
		scales, scaleRows = l.transposed(scales, count)
	}
	if ref.Spec.Layout == moe.ByRank {
		groupRows = 1
	}
	p = &moe.Parts{
		Rows: next(true, rows, count, 16), Scales: next(true, scales, scaleRows, 16),
		Experts: next(!padded, Format{ref.Index, ref.Columns()}, count, ref.Index.Size()),
		Weights: next(ref.Weights, Format{plait.Float32, ref.Columns()}, count, 4),
		Origins: next(true, Format{plait.Int32, 2}, count, 16),
		Groups:  next(ref.Fixed(), Format{plait.Int32, len(ref.locals[rank])}, groupRows, 4),
		Filled:  next(ref.Fixed() && !padded, Format{plait.Int32, 1}, 1, 4),
	}
	return p, err
}

// checkGiven checks that a batch refers to the parts that were given.
func (l *Layer) checkGiven(b *moe.Batch) error {
	p := l.Tokens.Into
	if p == nil {
		return nil
	}
	for i, pair := range [][2]plait.Tensor{{p.Rows, b.Rows}, {p.Scales, b.Scales}, {p.Experts, b.Experts}, {p.Weights, b.Weights}, {p.Origins, b.Origins}} {
		if given, got := pair[0], pair[1]; given.Type != 0 && got != given {
			return fmt.Errorf("rank %d: part %d of the batch is %v, want the given %v", l.team.Rank(), i, got, given)
		}
	}
	return nil
}
