package moecheck

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/moe"
)

// lacking returns the ranks that a call says it has gone without, and any other error.
func lacking(ex *moe.Exchange, err error) (ranks []int, _ error) {
	if e, ok := errors.AsType[*plait.Error](err); ok && errors.Is(err, plait.ErrPartial) {
		ranks = e.Ranks
	} else if err != nil {
		return nil, err
	}
	if !slices.Equal(ranks, ex.Masked()) {
		return nil, fmt.Errorf("a call has gone without ranks %v, and the mask is %v", ranks, ex.Masked())
	}
	return ranks, nil
}

// CheckMaskedDispatch takes what Dispatch has returned on host memory, and checks that the route and batch lack just
// the ranks that it names. It moves the results along with their rows, so no sum depends on whom a peer has masked.
func (l *Layer) CheckMaskedDispatch(ctx context.Context, ex *moe.Exchange, route moe.Route, batch moe.Batch, returned error) error {
	masked, err := lacking(ex, returned)
	if err != nil {
		return err
	}
	whole, c, rank := l.ref, *l.ref.Case, l.team.Rank()
	defer l.Expect(whole)
	c.Choices = slices.Clone(c.Choices)
	for _, peer := range masked {
		c.Choices[peer] = nil
	}
	l.Expect(NewReference(&c))
	size := whole.results.RowBytes()
	results := make([]byte, len(l.ref.batches[rank])*size)
	for row, from := range l.ref.batches[rank] {
		if from.real() {
			copy(results[row*size:], whole.results.row(rank, slices.Index(whole.batches[rank], from)))
		}
	}
	if l.Tokens.Results != 0 {
		l.Results.Rows = batch.Results
	}
	return errors.Join(l.CheckRoute(ctx, route), l.CheckBatch(ctx, batch), l.team.Copy(ctx, l.Results.Rows.Memory, plait.HostMemory(results)))
}

// CheckMaskedCombine is the same for what Combine has returned, and the sums.
func (l *Layer) CheckMaskedCombine(ctx context.Context, ex *moe.Exchange, returned error) error {
	masked, err := lacking(ex, returned)
	if err != nil {
		return err
	}
	c := *l.ref.Case
	defer l.Expect(l.ref)
	c.Masked = make([]bool, l.team.Size())
	for _, peer := range masked {
		c.Masked[peer] = true
	}
	l.Expect(NewReference(&c))
	return l.CheckSums(ctx)
}
