// Package moecheck runs package moe on seeded data and compares what comes out,
// bit for bit, with a plain reference. The conformance suite and the benchmark
// both verify through it.
//
// Any rank can work out any other's data from the seed, so each checks its own
// results with no communication.
package moecheck

import (
	"math"
	"math/rand/v2"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/moe"
)

// Case is one layer's traffic. It is the same on every rank.
type Case struct {
	Seed    uint64
	Spec    moe.Spec
	Choices [][]int32 // by rank: TopK for each token

	Index      plait.DType // of the choices
	Rows       Format      // of the tokens; Cols is Spec.Hidden but for plait.Bytes
	Scales     Format      // zero for none
	Quantize   moe.Scaling
	Weights    bool        // dispatch weights
	Results    plait.DType // to combine
	Weighted   bool        // combine with weights
	Biases     int
	Gradients  bool
	Extremes   bool        // the data has NaNs, infinities, denormals and signed zeros
	Ordinary   []bool      // by rank: its tensors are outside the heap
	Misaligned bool        // tensors start one element past a vector's boundary
	Load       plait.DType // of the load counters; zero for none
	Into       []int       // by rank: a bit for each field of moe.Parts that it gives, if there is such a part

	// For a fixed exchange.
	ColumnScales bool
	InPlace      []bool // by rank: its results pass through Batch.Results
	Split        []bool // by rank: it makes its calls in halves
	Masked       []bool // by rank: sums lack the terms of its experts
}

// Format is the type and width of a tensor.
type Format struct {
	Type plait.DType
	Cols int
}

// RowBytes returns the size of one row.
func (f Format) RowBytes() int { return f.Cols * f.Type.Size() }

// Tokens returns the number of a rank's tokens.
func (c *Case) Tokens(rank int) int { return len(c.Choices[rank]) / c.Spec.TopK }

// Arriving returns the formats of a batch's rows and scales.
func (c *Case) Arriving() (rows, scales Format) {
	if c.Quantize == 0 {
		return c.Rows, c.Scales
	}
	scales.Type, scales.Cols = c.Quantize.Scales(c.Rows.Cols)
	return Format{plait.FP8, c.Rows.Cols}, scales
}

// Columns returns the number of weights and experts that go with a row.
func (c *Case) Columns() int {
	if c.Spec.Layout == moe.ByRank {
		return c.Spec.TopK
	}
	return 1
}

// Fixed reports whether the case's exchange is fixed.
func (c *Case) Fixed() bool { return c.Spec.Fixed || c.Spec.Layout == moe.Padded }

// holds looks a rank up in a list that may be short.
func holds(byRank []bool, rank int) bool { return rank < len(byRank) && byRank[rank] }

// Uniform returns choices in which each token picks topK experts at random,
// distinct where there are enough.
func Uniform(random *rand.Rand, tokens, experts, topK int) []int32 {
	return draw(tokens, experts, topK, func() int { return random.IntN(experts) })
}

// Skewed is Uniform with expert e picked in proportion to about 1/sqrt(e+1), so
// that the first ranks get several times the rows of the last.
func Skewed(random *rand.Rand, tokens, experts, topK int) []int32 {
	return draw(tokens, experts, topK, func() int { return int(math.Pow(random.Float64(), 2) * float64(experts)) })
}

func draw(tokens, experts, topK int, pick func() int) []int32 {
	choices := make([]int32, 0, tokens*topK)
	lastToken := make([]int, experts)
	for token := 1; token <= tokens; token++ {
		for len(choices) < token*topK {
			if expert := pick(); lastToken[expert] != token || topK > experts {
				lastToken[expert] = token
				choices = append(choices, int32(expert))
			}
		}
	}
	return choices
}
