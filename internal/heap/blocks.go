package heap

import (
	"context"

	"github.com/plait-comm/plait/internal/fault"
)

func (b Block) extent() extent { return extent{b.Offset, b.Offset + b.Size} }

// Alloc returns a block whose contents are undefined, and which every peer has
// mapped. align is a power of two up to device.Granule.
func (h *Heap) Alloc(ctx context.Context, zone Zone, size, align int) (Block, error) {
	if size == 0 {
		return Block{}, nil
	}
	var block Block
	h.mu.Lock()
	place, err := h.find(zone, size, align, 0)
	if err == nil {
		block = h.take(place)
	}
	h.mu.Unlock()
	if err == nil {
		err = h.Back(ctx, block)
	}
	if err != nil {
		h.Free(block)
		return Block{}, err
	}
	return block, nil
}

// Find, Claim and Back are the steps of Alloc, for ranks that must agree on an offset.

// Find returns the lowest symmetric offset, at or above floor, where a block would fit.
func (h *Heap) Find(size, align, floor int) (int, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	place, err := h.find(Symmetric, size, align, floor)
	return place.begin, err
}

// Claim takes what Find found, unless another team has taken it since.
func (h *Heap) Claim(offset, size int) (Block, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	place, err := h.find(Symmetric, size, Align, offset)
	if err != nil || place.begin != offset {
		return Block{}, false
	}
	return h.take(place), true
}

// Unclaim is Free for a block that no work uses, which all views may have at once.
func (h *Heap) Unclaim(b Block) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.isLive(b) {
		h.forget(b)
	}
}

// Disown keeps a block from being freed when its view is dropped.
func (h *Heap) Disown(b Block) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.isLive(b) {
		h.live[b.Offset] = owned{Block: b}
	}
}

// find returns the lowest place that this view may take. The caller holds mu.
func (h *Heap) find(zone Zone, size, align, floor int) (extent, error) {
	if size > h.config.Limit-h.inUse {
		return extent{}, h.overLimit(size, h.backed)
	}
	size = roundUp(size, Align)
	for {
		place, ok := h.free[zone].fit(size, max(align, Align), floor)
		if !ok {
			return extent{}, fault.New("allocate", fault.ErrNoMemory, "rank %d needs %s in one piece, and its %s of addresses have no such gap",
				h.config.Rank, bytes(size), bytes(h.config.ZoneSize)).Blame(h.config.Rank).Advise("free what is no longer needed")
		}
		if floor = h.coolsUntil(place); floor == 0 {
			return place, nil
		}
	}
}

// coolsUntil returns the end of a range that overlaps e and is cooling in another
// view, or 0 if there is none. The caller holds mu.
func (h *Heap) coolsUntil(e extent) int {
	for _, view := range h.views {
		if first, end := view.cooling.touching(e); view != h && first < end {
			return view.cooling[end-1].end
		}
	}
	return 0
}

// take makes a block of a place from find. The caller holds mu.
func (h *Heap) take(place extent) Block {
	h.free[place.begin/h.config.ZoneSize].cut(place)
	h.cooling.cut(place)
	h.serial++
	block := Block{place.begin, place.size(), h.serial}
	h.live[block.Offset] = owned{block, h}
	h.inUse += block.Size
	return block
}

func (h *Heap) overLimit(size, backed int) error {
	return fault.New("allocate", fault.ErrNoMemory, "rank %d needs %s more, and its heap holds %s of at most %s",
		h.config.Rank, bytes(size), bytes(backed), bytes(h.config.Limit)).
		Blame(h.config.Rank).Advise("free what is no longer needed, or raise PLAIT_HEAP_LIMIT if the device has room")
}

// Live reports whether a block of any view is allocated and not empty.
func (h *Heap) Live(b Block) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.isLive(b)
}

func (h *Heap) isLive(b Block) bool { return b.serial != 0 && h.live[b.Offset].serial == b.serial }

// Free makes a block's offsets available: at once to this view, and after Settle
// to the others. It ignores a block that is not Live.
func (h *Heap) Free(b Block) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.isLive(b) {
		return
	}
	h.forget(b)
	if h.config.Queued {
		h.cooling.give(b.extent())
	}
}

// forget frees a live block. The caller holds mu.
func (h *Heap) forget(b Block) {
	delete(h.live, b.Offset)
	h.inUse -= b.Size
	h.free[b.Offset/h.config.ZoneSize].give(b.extent())
}

// Settle says that no work uses the blocks that this view has freed.
func (h *Heap) Settle() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.cooling = h.cooling[:0]
}
