package moe

import (
	"cmp"
	"fmt"
	"math"
	"reflect"
	"slices"
	"unique"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/fault"
)

// Limits on a [Spec].
const (
	MaxExperts = device.MaxExperts
	MaxTopK    = device.MaxTopK
	MaxHidden  = 1 << 20
	MaxAlign   = 1 << 16

	// MaxChoices bounds ranks times MaxTokens times TopK.
	MaxChoices = maxRows

	MaxFixedExperts = device.MaxFixedExperts
)

// maxRows is half the range of an int32, which leaves room for padding.
const maxRows = 1 << 30

// maxFixedElements, in all ranks' tokens, lets an int32 number the pieces of their rows.
const maxFixedElements = 1 << 36

// Lanes is the number of routes that a fixed exchange can have alive at once.
const Lanes = 2

// Layout is how the rows that a rank receives are arranged.
type Layout int

const (
	// ByRank has a row for each token that chose any of the rank's experts, in
	// order of source rank and then token. It moves the fewest bytes. The caller
	// applies a row's weights and sums over its local experts.
	ByRank Layout = iota
	// ByExpert has a row for each choice, grouped by local expert for a grouped
	// GEMM. A group is in order of source rank, token and slot, and is padded with
	// zero rows to a multiple of Spec.Align.
	ByExpert
	// Padded is ByExpert with Spec.Capacity rows for every expert, for a masked or
	// batched GEMM. Rows past an expert's count are undefined. It implies Spec.Fixed.
	Padded
)

func (l Layout) String() string {
	switch l {
	case ByRank:
		return "by rank"
	case ByExpert:
		return "by expert"
	case Padded:
		return "padded"
	}
	return fmt.Sprintf("layout %d", int(l))
}

// Spec describes an exchange. It must be the same on every rank.
type Spec struct {
	Experts   int
	TopK      int // choices per token
	Hidden    int // elements per token
	MaxTokens int // per rank and call; unless Fixed, memory follows the real number

	Layout Layout
	// Align rounds up each expert's group of rows in ByExpert. The default is 1.
	Align int
	// Placement gives each expert's rank. A rank's experts are numbered from 0 in
	// ascending order. By default, ranks hold consecutive experts, and the first
	// Experts%ranks hold one more than the rest.
	Placement []int

	// Fixed gives batches one shape whatever the routing, and leaves the counts on
	// the device. No call then waits on the host: each can be captured in a CUDA
	// graph, or split in halves. It is meant for decoding, with a small MaxTokens.
	Fixed bool
	// Capacity is the number of rows in a fixed batch, or in Padded for each
	// expert. The default has room for any routing in which no token names an
	// expert twice. If more arrive, the world fails with [plait.ErrOverflow].
	Capacity int
	// Results is the widest type that a fixed exchange combines. The default is BF16.
	Results plait.DType
	// Maskable has a fixed exchange go on without ranks that die, leave, fail or stay silent past the timeout, even once
	// the world has failed. Batches then lack their tokens, and sums the terms of their experts. Each call that receives
	// without some rank returns [plait.ErrPartial] along with its result; for work that was queued or replayed on a
	// GPU, [plait.Team.Sync] does. See [Exchange.Masked].
	Maskable bool

	// SMs is how many multiprocessors a call uses, or on the host how many
	// goroutines. The default is 16 or 8, or this rank's share of a device if less.
	// A fixed exchange takes its whole share of a GPU, or one less across islands.
	SMs int
	// Push makes Combine write results to their tokens' ranks even when those
	// could read them in place. That moves more bytes, but waits for no remote read.
	Push bool
}

func (s *Spec) check(op string, ranks int) error {
	for _, field := range []struct {
		name             string
		value, low, high int
	}{
		{"the number of ranks", ranks, 1, plait.MaxRanks},
		{"Spec.Experts", s.Experts, 1, MaxExperts},
		{"Spec.TopK", s.TopK, 1, MaxTopK},
		{"Spec.Hidden", s.Hidden, 1, MaxHidden},
		{"Spec.MaxTokens", s.MaxTokens, 1, math.MaxInt32},
		{"Spec.Layout", int(s.Layout), int(ByRank), int(Padded)},
		{"Spec.Capacity", s.Capacity, 0, maxRows},
		{"Spec.Align", s.Align, 0, MaxAlign},
		{"Spec.SMs", s.SMs, 0, device.MaxChannels},
	} {
		if field.value < field.low || field.value > field.high {
			return invalid(op, "%s is %d, and must be from %d to %d", field.name, field.value, field.low, field.high)
		}
	}
	if most := maxRows / (ranks * s.TopK); s.MaxTokens > most {
		return invalid(op, "Spec.MaxTokens is %d, and must be at most %d with %d ranks and top-%d", s.MaxTokens, most, ranks, s.TopK)
	}
	if s.Layout != ByExpert && s.Align > 1 {
		return invalid(op, "Spec.Align is %d, but the layout %v has no groups to align", s.Align, s.Layout)
	}
	if len(s.Placement) != 0 && len(s.Placement) != s.Experts {
		return invalid(op, "Spec.Placement has %d entries for %d experts", len(s.Placement), s.Experts)
	}
	for expert, rank := range s.Placement {
		if rank < 0 || rank >= ranks {
			return invalid(op, "Spec.Placement puts expert %d on rank %d, and there are %d ranks", expert, rank, ranks)
		}
	}
	return s.checkFixed(op, ranks)
}

func (s *Spec) checkFixed(op string, ranks int) error {
	if !s.fixed() {
		if s.Capacity != 0 || s.Results != 0 {
			return invalid(op, "Spec.Capacity and Spec.Results are for a fixed exchange").Advise("set Spec.Fixed, or leave them out")
		}
		if s.Maskable {
			return invalid(op, "Spec.Maskable is for a fixed exchange").Advise("set Spec.Fixed")
		}
		return nil
	}
	if s.Experts > MaxFixedExperts {
		return invalid(op, "Spec.Experts is %d, and a fixed exchange takes at most %d", s.Experts, MaxFixedExperts)
	}
	if s.Results != 0 && !s.Results.Summable() {
		return invalid(op, "Spec.Results is %v, and Combine takes bf16, fp16 or f32", s.Results)
	}
	full := s.withDefaults(ranks, 1)
	local := full.mostLocalExperts(ranks)
	switch most := device.MaxFixedCounts/roundUp(ranks, device.CountRanks) - 1; {
	case local > most:
		return invalid(op, "one rank has %d experts, and a fixed exchange of %d ranks takes at most %d", local, ranks, most)
	case ranks*s.MaxTokens > maxFixedElements/s.Hidden:
		return invalid(op, "Spec.MaxTokens is %d, and a fixed exchange of this size takes at most %d", s.MaxTokens, maxFixedElements/s.Hidden/ranks)
	case full.Capacity < s.Align:
		return invalid(op, "Spec.Capacity is %d, and one row takes the %d of Spec.Align", s.Capacity, s.Align)
	case s.Layout == Padded && full.Capacity > maxRows/local:
		return invalid(op, "%d experts of one rank with a capacity of %d make more than %d rows", local, full.Capacity, maxRows).
			Advise("lower Spec.Capacity or Spec.MaxTokens")
	}
	return nil
}

func (s *Spec) fixed() bool { return s.Fixed || s.Layout == Padded }

// mostLocalExperts needs a placement.
func (s *Spec) mostLocalExperts(ranks int) int {
	counts := make([]int, ranks)
	for _, rank := range s.Placement {
		counts[rank]++
	}
	return slices.Max(counts)
}

// worstCase returns the capacity that any routing without repeats fits in.
func (s *Spec) worstCase(ranks int) int {
	tokens, local := ranks*s.MaxTokens, s.mostLocalExperts(ranks)
	if s.Layout != ByExpert {
		return tokens
	}
	return min(local*roundUp(tokens, s.Align), (tokens*s.TopK+local*(s.Align-1))/s.Align*s.Align)
}

// withDefaults returns a checked spec with nothing left to defaults.
func (s Spec) withDefaults(ranks, channels int) Spec {
	s.Align, s.SMs, s.Fixed = max(s.Align, 1), cmp.Or(s.SMs, channels), s.fixed()
	if len(s.Placement) == 0 {
		s.Placement = make([]int, 0, s.Experts)
		for rank := range ranks {
			for range device.DefaultExperts(rank, ranks, s.Experts) {
				s.Placement = append(s.Placement, rank)
			}
		}
	}
	if s.Fixed {
		s.Capacity, s.Results = cmp.Or(s.Capacity, s.worstCase(ranks)), cmp.Or(s.Results, plait.BF16)
	}
	return s
}

// routing stands for all of a spec that its routes depend on.
func (s Spec) routing() unique.Handle[string] {
	s.Hidden, s.SMs, s.Push = 0, 0, false
	return unique.Make(fmt.Sprint(s))
}

// compare names the first difference between the ranks' specs.
func compare(op string, specs []Spec) error {
	mismatch := func(rank int, name string, first, other any) error {
		return fault.New(op, plait.ErrMismatch, "Spec.%s is %v on rank 0, but %v on rank %d", name, first, other, rank).Blame(0, rank)
	}
	for rank, spec := range specs {
		for field, value := range reflect.ValueOf(spec).Fields() {
			if first := reflect.ValueOf(specs[0]).FieldByIndex(field.Index); value.Comparable() && !value.Equal(first) {
				return mismatch(rank, field.Name, first, value)
			}
		}
		if first, other := len(specs[0].Placement), len(spec.Placement); other != first {
			return mismatch(rank, "Placement's length", first, other)
		}
		for expert, home := range spec.Placement {
			if first := specs[0].Placement[expert]; home != first {
				return mismatch(rank, fmt.Sprintf("Placement[%d]", expert), first, home)
			}
		}
	}
	return nil
}

func invalid(op, format string, args ...any) *fault.Error {
	return fault.New(op, plait.ErrInvalid, format, args...)
}
