package host

import (
	"cmp"
	"context"
	"sync/atomic"
	"unsafe"

	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/device/host/simd"
)

// A courier is the part of a device.MaskedLane that deals with peers. It runs in the caller's goroutine, between the halves.
type courier struct {
	*device.MaskedLane
	first  *channel // whose inboxes it uses
	team   *device.Team
	ctx    context.Context
	number uint64 // of the call
	err    error  // of the wires
}

func (q *queue) runMasked(ctx context.Context, k *device.MaskedLane) error {
	t := k.Header()
	half := func(which device.Halves) bool {
		k.Half = which
		q.runChannels(ctx, k)
		return t.Status.Failed() == 0
	}
	ok := !k.Sends() || half(device.Send)
	// A queue's first channel exists, since Receive follows Send.
	c := courier{MaskedLane: k, first: q.channels[0], team: t, ctx: ctx}
	c.first.team, c.first.inboxes, c.first.done = t, k.OwnInboxes, ctx.Done()
	if c.number = c.own().Counter.Sent; ok && k.Sends() {
		c.send()
	}
	if ok && c.err == nil && k.Halves&device.Receive != 0 && c.callRoll() {
		c.openLetters()
		half(device.Receive)
	}
	if c.err != nil || t.Status.Failed() != 0 {
		Spoil(k.Kernel)
	}
	return c.err
}

func (c *courier) own() *device.Inbox { return c.first.inbox(c.team.Rank, c.team.Rank) }

func (c *courier) skips(rank int32) bool { return masks(c.Mask, rank) }

func masks(m *device.Mask, rank int32) bool {
	return slice[uint32](unsafe.Pointer(m.Masked), rank+1)[rank] != 0
}

// mirrorPart returns the offset of a part of a rank's mirror, in any heap.
func mirrorPart(m *device.Mirrors, rank int32, parity uint64, part int64) int64 {
	return m.Offset + (2*int64(rank)+int64(parity))*m.Copy + part
}

// letter returns the room for a letter in a rank's mirror here.
func (c *courier) letter(rank int32, part int64) []byte {
	return slice[byte](unsafe.Add(c.team.Own, mirrorPart(c.Mirrors, rank, c.number%2, part)), int(c.Mirrors.Marks)+int(c.MaxTokens))
}

func (c *courier) mapped(rank int32, offset int64) unsafe.Pointer {
	return unsafe.Add(c.team.Heap, int64(c.Mask.Places[rank])*c.team.Span+offset)
}

// put writes to this rank's mirror on another.
func (c *courier) put(rank int32, part int64, src unsafe.Pointer, size int) {
	switch offset := mirrorPart(c.Mirrors, c.team.Rank, c.number%2, part); {
	case size == 0 || c.err != nil:
	case c.Mask.Places[rank] < 0:
		c.err = c.Wires.Put(c.ctx, int(rank), offset, src, size)
	default:
		copy(slice[byte](c.mapped(rank, offset), size), slice[byte](src, size))
	}
}

// set comes after the puts to the rank.
func (c *courier) set(rank int32, offset int64, value uint64) {
	switch {
	case c.err != nil:
	case c.Mask.Places[rank] < 0:
		c.err = c.Wires.Set(c.ctx, int(rank), offset, value)
	default:
		simd.Fence()
		atomic.StoreUint64((*uint64)(c.mapped(rank, offset)), value)
	}
}

// send gives each rank that is not masked its part of what the send half has left.
func (c *courier) send() {
	t := c.team
	for i := range t.Ranks {
		rank := c.first.peerAfter(i)
		if c.skips(rank) {
			continue
		}
		letter := c.letter(rank, c.Mirrors.Outgoing)
		switch k := c.Kernel.(type) {
		case *device.FixedDispatch:
			letter = letter[:int(c.Mirrors.Marks)+int(t.Message.Offer.Tokens)]
			c.putTokens(k, rank, letter[c.Mirrors.Marks:])
		case *device.FixedCombine:
			letter = letter[:device.LetterCounts]
			c.putResults(k, rank)
		}
		if rank != t.Rank {
			copy(letter, bytesOf(&c.own().Messages[c.number%2]))
			c.put(rank, c.Mask.Mailbox, unsafe.Pointer(&letter[0]), len(letter))
			c.set(rank, c.Mask.Posts+int64(t.Rank)*int64(unsafe.Sizeof(device.Counter{})), c.number)
		}
	}
	if c.Wires != nil {
		c.err = cmp.Or(c.err, c.Wires.Settle(c.ctx))
	}
}

func (c *courier) putTokens(k *device.FixedDispatch, rank int32, marks []byte) {
	for token, mark := range marks {
		if mark != 0 {
			c.put(rank, c.Mirrors.Stage+int64(token)*int64(k.Stage.Pitch), k.At(k.Rank, k.Staged(c.number%2, token)), int(k.Stage.Pitch))
		}
	}
}

// resultParts returns where a mirror has the row of a token that is at some depth, and its gradients.
func resultParts(lane *device.MaskedLane, k *device.FixedCombine, token int, depth int32) (row, gradients int64) {
	place := int64(token)*int64(lane.Mask.Depth) + int64(depth)
	return lane.Mirrors.Stage + place*int64(k.Pitch), lane.Mask.Gradients + place*4*int64(k.Model.Columns())
}

func (c *courier) putResults(k *device.FixedCombine, rank int32) {
	rowBytes := int(k.Message.Call.RowBytes)
	// The lane's last call was along the same route.
	for token := range int(c.first.inbox(k.Rank, rank).Messages[1-c.number%2].Offer.Tokens) {
		depth := int32(0)
		for _, slot := range c.first.placed(&k.Lane, k.Model.TopK, k.Rank, rank, token) {
			if slot.Rank != k.Rank || slot.Term < 0 || depth == c.Mask.Depth { // in the last case the token's rank fails
				continue
			}
			row, gradients := resultParts(c.MaskedLane, k, token, depth)
			if c.put(rank, row, unsafe.Add(k.Rows, int(slot.Row)*rowBytes), rowBytes); k.Message.Call.Weights != 0 {
				c.put(rank, gradients, rowGradients(k, slot), 4*k.Model.Columns())
			}
			depth++
		}
	}
}

// sumKept is the receive half of a combine.
func (c *channel) sumKept(k *device.FixedCombine) bool {
	for token, end := c.share(k.Rank); token < end; token++ {
		slots, fits := c.keptSlots(k, token)
		if !fits {
			return false
		}
		at := func(rank int32, part int64) unsafe.Pointer {
			return unsafe.Add(k.Own, mirrorPart(c.masked.Mirrors, rank, c.parity, part))
		}
		c.sumRows(&k.Combine, slots, token, true, func(slot device.Slot) unsafe.Pointer {
			row, _ := resultParts(c.masked, k, token, slot.Row)
			return at(slot.Rank, row)
		})
		c.sumGradients(&k.Combine, slots, token, func(slot device.Slot) unsafe.Pointer {
			_, gradients := resultParts(c.masked, k, token, slot.Row)
			return at(slot.Rank, gradients)
		})
	}
	return true
}

// keptSlots returns a copy of a token's slots, in which masked ranks have no terms and each row is a depth.
func (c *channel) keptSlots(k *device.FixedCombine, token int) (kept []device.Slot, fits bool) {
	mask, slots := c.masked.Mask, c.placed(&k.Lane, k.Model.TopK, k.Rank, k.Ranks, token)
	c.numbered = append(c.numbered[:0], slots...)
	for i, slot := range slots {
		keep := &c.numbered[i]
		if keep.Term = -1; slot.Term < 0 || masks(mask, slot.Rank) {
			continue
		}
		keep.Term, keep.Row = 0, 0
		for _, other := range slots {
			if other.Term >= 0 && other.Term < slot.Term && !masks(mask, other.Rank) {
				keep.Term, keep.Row = keep.Term+1, keep.Row+oneIf(other.Rank == slot.Rank)
			}
		}
		if keep.Row >= mask.Depth {
			c.report(device.FailCrowded, slot.Rank, device.Call{}, int64(token), int64(mask.Depth))
			return nil, false
		}
	}
	return c.numbered, true
}
