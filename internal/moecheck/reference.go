package moecheck

import (
	"cmp"
	"encoding/binary"
	"math"
	"slices"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/moe"
)

// Reference is what a case must give, worked out plainly and
// with none of the product's planning or kernels. Ranks may share one.
type Reference struct {
	*Case
	ranks          int
	homes          []int      // by expert
	locals         [][]int    // by rank: its experts
	batches        [][]origin // by rank and row
	terms          [][][]term // by rank and token, in the order of the sum
	filled         []int      // by rank: the rows before the spare ones
	capacity, need int        // of a fixed exchange: what it has, and what the case takes

	tokens, scales, weights, results, gradients source
	biases                                      [2]source
	zeros                                       []byte // an empty sum
}

// origin is where a row comes from. Slot is -1 by rank.
type origin struct{ rank, token, slot int }

// The rows that come from no token.
var (
	padding = origin{-1, -1, -1} // zeros
	spare   = origin{-1, -1, -2} // labelled as padding, but with any contents
	unused  = origin{-1, -1, -3} // anything at all
)

func (o origin) real() bool { return o.rank >= 0 }

// term is where a part of a token's sum lies.
type term struct{ rank, row, slot int }

// NewReference works out a case.
func NewReference(c *Case) *Reference {
	r, results := arranged(c), Format{c.Results, c.Spec.Hidden}
	r.tokens, r.scales, r.weights = c.source(1, c.Rows), c.source(2, c.Scales), c.source(3, Format{plait.Float32, c.Spec.TopK})
	if r.results = c.source(4, results); c.Gradients {
		r.gradients = c.source(5, Format{plait.Float32, c.Columns()})
	}
	r.zeros = make([]byte, results.RowBytes())
	for i := range c.Biases {
		r.biases[i] = c.source(6+uint64(i), results)
	}
	return r
}

// arranged returns a reference that knows where rows go, and has no data.
func arranged(c *Case) *Reference {
	r := &Reference{Case: c, ranks: len(c.Choices), homes: c.Spec.Placement}
	if r.homes == nil {
		for rank := range r.ranks {
			count := c.Spec.Experts / r.ranks
			if rank < c.Spec.Experts%r.ranks {
				count++
			}
			r.homes = append(r.homes, slices.Repeat([]int{rank}, count)...)
		}
	}
	r.locals = make([][]int, r.ranks)
	for expert, rank := range r.homes {
		r.locals[rank] = append(r.locals[rank], expert)
	}
	r.arrange()
	return r
}

func (r *Reference) choices(rank, token int) []int32 {
	return r.Choices[rank][token*r.Spec.TopK:][:r.Spec.TopK]
}

// arrange lists the rows of every batch, and from them the terms of every sum.
func (r *Reference) arrange() {
	r.batches, r.terms = make([][]origin, r.ranks), make([][][]term, r.ranks)
	groups := make([][]origin, r.Spec.Experts)
	for rank := range r.ranks {
		r.terms[rank] = make([][]term, r.Tokens(rank))
		for token := range r.Tokens(rank) {
			for slot, expert := range r.choices(rank, token) {
				if expert < 0 {
					continue
				}
				groups[expert] = append(groups[expert], origin{rank, token, slot})
				batch, row := &r.batches[r.homes[expert]], origin{rank, token, -1}
				if len(*batch) == 0 || (*batch)[len(*batch)-1] != row {
					*batch = append(*batch, row)
				}
			}
		}
	}
	r.capacity = cmp.Or(r.Spec.Capacity, r.worstCase())
	extend := func(rows []origin, to int, with origin) []origin {
		r.need = max(r.need, len(rows))
		return append(rows, slices.Repeat([]origin{with}, max(0, to-len(rows)))...)
	}
	if r.Spec.Layout != moe.ByRank {
		clear(r.batches)
		for expert, group := range groups {
			for len(group)%max(r.Spec.Align, 1) != 0 {
				group = append(group, padding)
			}
			if r.Spec.Layout == moe.Padded {
				group = extend(group, r.capacity, unused)
			}
			r.batches[r.homes[expert]] = append(r.batches[r.homes[expert]], group...)
		}
	}
	for rank, batch := range r.batches {
		if r.filled = append(r.filled, len(batch)); r.Spec.Fixed && r.Spec.Layout != moe.Padded {
			r.batches[rank] = extend(batch, r.capacity, spare)
		}
		for row, from := range batch {
			if from.real() && !holds(r.Masked, rank) {
				terms := &r.terms[from.rank][from.token]
				*terms = append(*terms, term{rank, row, from.slot})
			}
		}
	}
	for _, tokens := range r.terms {
		for _, terms := range tokens {
			slices.SortStableFunc(terms, func(a, b term) int { return a.slot - b.slot })
		}
	}
}

// worstCase returns the default capacity. By expert, each group may have almost
// a whole Align of padding, and has at most a row for each token.
func (r *Reference) worstCase() int {
	tokens, align, experts := r.ranks*r.Spec.MaxTokens, max(r.Spec.Align, 1), 0
	if r.Spec.Layout != moe.ByExpert {
		return tokens
	}
	for _, local := range r.locals {
		experts = max(experts, len(local))
	}
	return align * min(experts*((tokens+align-1)/align), (tokens*r.Spec.TopK+experts*(align-1))/align)
}

// Need returns the least Spec.Capacity that a fixed case fits in.
func (c *Case) Need() int { return arranged(c).need }

// counts returns what a rank's route must say.
func (r *Reference) counts(rank int) (fromRank, perExpert, starts []int) {
	fromRank, perExpert = make([]int, r.ranks), make([]int, len(r.locals[rank]))
	for from := range r.ranks {
		for token := range r.Tokens(from) {
			arrives := false
			for _, expert := range r.choices(from, token) {
				if local := r.localIndex(rank, expert); local >= 0 {
					perExpert[local]++
					arrives = true
				}
			}
			if arrives {
				fromRank[from]++
			}
		}
	}
	if r.Spec.Layout != moe.ByRank {
		row, align := 0, max(r.Spec.Align, 1)
		for _, count := range perExpert {
			if starts = append(starts, row); r.Spec.Layout == moe.Padded {
				count = r.capacity
			}
			row += (count + align - 1) / align * align
		}
	}
	return fromRank, perExpert, starts
}

// load returns a rank's load counters after some dispatches. They start where an
// Int64 is about to need its upper half.
func (r *Reference) load(rank, dispatches int) []byte {
	_, counts, _ := r.counts(rank)
	for i := range counts {
		counts[i] = 1<<32 - 2 + dispatches*counts[i]
	}
	return integers(r.Load, counts...)
}

func (r *Reference) localIndex(rank int, expert int32) int {
	if expert < 0 || r.homes[expert] != rank {
		return -1
	}
	local, _ := slices.BinarySearch(r.locals[rank], int(expert))
	return local
}

// payload returns the row and scales of a batch, or nil if they may be anything.
func (r *Reference) payload(from origin) (row, scales []byte) {
	rowFormat, scaleFormat := r.Arriving()
	switch {
	case from == padding:
		return make([]byte, rowFormat.RowBytes()), make([]byte, scaleFormat.RowBytes())
	case !from.real():
		return nil, nil
	case r.Quantize != 0:
		return quantize(r.tokens.floats(from.rank, from.token), r.Quantize)
	}
	return r.tokens.row(from.rank, from.token), r.scales.row(from.rank, from.token)
}

//go:norace
func quantize(values []float32, rule moe.Scaling) (row, scales []byte) {
	row, values = make([]byte, len(values)), slices.Clone(values)
	for at := 0; at < len(values); at += 128 {
		block, largest := values[at:min(at+128, len(values))], float32(1e-4)
		for _, x := range block {
			if magnitude := float32(math.Abs(float64(x))); magnitude > largest {
				largest = magnitude
			}
		}
		scale, multiplier := largest*float32(1.0/448), 448/largest
		if rule != moe.ScalePlain {
			if fraction, exponent := math.Frexp(float64(scale)); fraction > 0.5 && fraction < 1 {
				scale = float32(math.Ldexp(1, exponent))
			}
			multiplier = 1 / scale
		}
		for i := range block {
			block[i] *= multiplier
		}
		if rule == moe.ScaleUE8M0 {
			scales = append(scales, byte(math.Float32bits(scale)>>23))
		} else {
			scales = binary.LittleEndian.AppendUint32(scales, math.Float32bits(scale))
		}
	}
	plait.FP8.StoreRow(row, values)
	return row, append(scales, make([]byte, -len(scales)&3)...)
}

// labels returns a row's local experts, weights and origin, or nil as payload does.
func (r *Reference) labels(rank int, from origin) (experts, weights, origins []byte) {
	if from == unused {
		return nil, nil, nil
	}
	locals := make([]int, r.Columns())
	weights = make([]byte, 4*r.Columns())
	for column := range r.Columns() {
		local, slot := -1, max(from.slot, column)
		if from.real() {
			local = r.localIndex(rank, r.choices(from.rank, from.token)[slot])
		}
		if local >= 0 {
			copy(weights[4*column:], r.weights.row(from.rank, from.token)[4*slot:][:4])
		}
		locals[column] = local
	}
	return integers(r.Index, locals...), weights, integers(plait.Int32, from.rank, from.token)
}

//go:norace
func addRow(sums []float32, weight float32, row []float32) {
	for i, x := range row {
		sums[i] += float32(weight * x) // the conversion forbids fusing
	}
}

// total adds a token's terms to sums, and rounds them to a type. islands has each rank's. Unless the
// exchange is fixed, the terms of another island make one rounded sum, in the place of their first.
func (r *Reference) total(islands []int, rank int, terms []term, sums []float32, t plait.DType, add func([]float32, term)) []byte {
	for i, first := range terms {
		elsewhere := func(other term) bool { return islands[other.rank] != islands[first.rank] }
		if r.Fixed() || islands[first.rank] == islands[rank] {
			add(sums, first)
		} else if there := slices.DeleteFunc(slices.Clone(terms), elsewhere); there[0] == terms[i] {
			partial := make([]float32, len(sums))
			t.LoadRow(partial, r.total(islands, first.rank, there, partial, t, add))
			addRow(sums, 1, partial)
		}
	}
	row := make([]byte, len(sums)*t.Size())
	t.StoreRow(row, sums)
	return row
}

// sum returns a token's combined row.
func (r *Reference) sum(islands []int, rank, token int) []byte {
	if r.Biases == 0 && len(r.terms[rank][token]) == 0 {
		return r.zeros
	}
	sums := make([]float32, r.Spec.Hidden)
	for i := range r.Biases {
		addRow(sums, 1, r.biases[i].floats(rank, token))
	}
	return r.total(islands, rank, r.terms[rank][token], sums, r.Results, func(sums []float32, t term) {
		weight := float32(1)
		if r.Weighted {
			weight = r.weights.floats(rank, token)[t.slot]
		}
		addRow(sums, weight, r.results.floats(t.rank, t.row))
	})
}

// gradient returns the gradients of a token's weights.
func (r *Reference) gradient(islands []int, rank, token int) []byte {
	return r.total(islands, rank, r.terms[rank][token], make([]float32, r.Spec.TopK), plait.Float32, func(sums []float32, t term) {
		addRow(sums[max(t.slot, 0):], 1, r.gradients.floats(t.rank, t.row))
	})
}

func integers[T int | int32](t plait.DType, values ...T) []byte {
	row := make([]byte, 0, len(values)*t.Size()+8)
	for _, value := range values {
		row = binary.LittleEndian.AppendUint64(row, uint64(value))[:len(row)+t.Size()]
	}
	return row
}

// Traffic counts the rows that a case moves, over all ranks.
type Traffic struct {
	Tokens   int // in all
	Routed   int // tokens with at least one expert
	Rows     int // in batches, padding aside
	Padding  int
	Visits   int // pairs of a token and a rank that has one of its experts
	Crossing int // those of them in which that is another rank
	Expanded int // those of them with several rows there
	Remote   int // rows on another rank than their token
	// The rows that cross between islands: one for each token and other island, each way. In a fixed
	// exchange, one goes out to each rank there, and all come back.
	Out, Back int
}

// Traffic returns what the case moves, given each rank's island.
func (r *Reference) Traffic(islands []int) (t Traffic) {
	for rank, tokens := range r.terms {
		if r.Spec.Layout == moe.ByExpert {
			t.Padding += r.filled[rank]
		}
		for _, terms := range tokens {
			t.Tokens++
			t.Routed += min(len(terms), 1)
			t.Rows += len(terms)
			rowsOn := map[int]int{}
			for _, term := range terms {
				rowsOn[term.rank]++
			}
			t.Visits += len(rowsOn)
			delete(rowsOn, rank)
			reached := map[int]bool{islands[rank]: true}
			for other, rows := range rowsOn {
				if island := islands[other]; r.Fixed() && island != islands[rank] {
					t.Out, t.Back = t.Out+1, t.Back+rows
				} else if !reached[island] {
					t.Out, t.Back, reached[island] = t.Out+1, t.Back+1, true
				}
				t.Crossing++
				t.Expanded += min(rows-1, 1)
				t.Remote += rows
			}
		}
	}
	t.Padding = max(0, t.Padding-t.Rows)
	return t
}
