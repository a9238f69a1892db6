package plait

import (
	"context"

	"github.com/plait-comm/plait/internal/core"
	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/device/host/simd"
)

// Place is an offset in a symmetric buffer, and so an address on every rank that has
// the buffer. Any team may use it to reach those ranks; [Buffer.Free]
// waits only for the work of the team that allocated it.
type Place struct {
	buffer Buffer
	offset int
}

// At returns the place at an offset in a symmetric buffer. The call that takes it checks it.
func (b Buffer) At(offset int) Place { return Place{b, offset} }

// Put writes src at a place on a rank, and waits until it is there. On a GPU, src may
// be host memory.
func (t *Team) Put(ctx context.Context, to int, dst Place, src Memory) error {
	_, err := t.access(ctx, &access{op: device.OpPut, wait: true, peer: to, remote: dst, local: src})
	return err
}

// QueuePut is Put in stream order. src is on the world's device.
func (t *Team) QueuePut(ctx context.Context, to int, dst Place, src Memory) error {
	_, err := t.access(ctx, &access{op: device.OpPut, peer: to, remote: dst, local: src})
	return err
}

// StartPut is QueuePut for a src that the caller neither changes nor frees before Fence or
// Quiet. From a host's heap to another island, it then needs no copy and no wait.
func (t *Team) StartPut(ctx context.Context, to int, dst Place, src Memory) error {
	_, err := t.access(ctx, &access{op: device.OpPut, lends: true, peer: to, remote: dst, local: src})
	return err
}

// Get fills dst from a place on a rank, and waits until it is full. On a GPU, dst may
// be host memory.
func (t *Team) Get(ctx context.Context, from int, src Place, dst Memory) error {
	_, err := t.access(ctx, &access{op: device.OpGet, wait: true, peer: from, remote: src, local: dst})
	return err
}

// QueueGet is Get in stream order. dst is on the world's device.
func (t *Team) QueueGet(ctx context.Context, from int, src Place, dst Memory) error {
	_, err := t.access(ctx, &access{op: device.OpGet, peer: from, remote: src, local: dst})
	return err
}

// PutSignal is Put, and then an update of a word on the same rank, usually [Set] or
// [Add]. A rank that sees the update sees the bytes.
func (t *Team) PutSignal(ctx context.Context, to int, dst Place, src Memory, word Place, u Update) error {
	_, err := t.access(ctx, &access{op: device.OpPut, wait: true, peer: to, remote: dst, local: src, signals: true, word: word, update: u})
	return err
}

// QueuePutSignal is PutSignal in stream order. src is on the world's device.
func (t *Team) QueuePutSignal(ctx context.Context, to int, dst Place, src Memory, word Place, u Update) error {
	_, err := t.access(ctx, &access{op: device.OpPut, peer: to, remote: dst, local: src, signals: true, word: word, update: u})
	return err
}

// Atomic updates a word on a rank, waits, and returns the word's old value.
func (t *Team) Atomic(ctx context.Context, on int, word Place, u Update) (old uint64, err error) {
	return t.access(ctx, &access{op: device.OpAtomic, wait: true, peer: on, word: word, update: u})
}

// QueueAtomic is Atomic in stream order. The old value goes to old, which is 8 aligned
// bytes on the world's device, or nowhere if old is empty.
func (t *Team) QueueAtomic(ctx context.Context, on int, word Place, u Update, old Memory) error {
	_, err := t.access(ctx, &access{op: device.OpAtomic, peer: on, word: word, update: u, old: old})
	return err
}

// AnyRank stands for all other ranks of the team, in a wait that any of them may end.
const AnyRank = device.AnyRank

// WaitUntil waits until a word on this rank meets a condition, and returns the value
// that did. from is the rank that is to write the word, or [AnyRank]: the wait fails
// once it has left the job, and a timeout blames it.
func (t *Team) WaitUntil(ctx context.Context, from int, word Place, c Condition) (seen uint64, err error) {
	return t.access(ctx, &access{op: device.OpWaitUntil, wait: true, peer: from, word: word, until: c})
}

// QueueWaitUntil is WaitUntil in stream order: later work waits, the caller does not.
func (t *Team) QueueWaitUntil(ctx context.Context, from int, word Place, c Condition) error {
	_, err := t.access(ctx, &access{op: device.OpWaitUntil, peer: from, word: word, until: c})
	return err
}

// Fence completes this rank's earlier puts, gets and atomics on the team before any
// later one begins. The caller does not wait: it is Quiet in stream order.
func (t *Team) Fence(ctx context.Context) error {
	if err := t.core().Enter(ctx, "fence"); err != nil {
		return err
	}
	defer t.core().Leave()
	simd.Fence() // for the caller's own stores; a GPU's stream keeps the order by itself
	return t.core().Span().Fence(ctx, "fence")
}

// Quiet waits until all that this rank has queued on the team is done and visible to
// its peers, and returns the failure of any of it, as [Team.Sync] does.
func (t *Team) Quiet(ctx context.Context) error {
	simd.Fence()
	return t.sync(ctx, "quiet")
}

// access is the arguments of a one-sided call.
type access struct {
	op           device.Op
	wait         bool
	signals      bool // a put also updates word
	lends        bool // a put's source outlasts the call
	peer         int
	remote, word Place
	local, old   Memory
	update       Update
	until        Condition
}

func (a *access) copies() bool { return a.op == device.OpPut || a.op == device.OpGet }

func (t *Team) access(ctx context.Context, a *access) (uint64, error) {
	c, op := t.core(), a.op.String()
	if err := c.Enter(ctx, op); err != nil {
		return 0, err
	}
	defer c.Leave()
	if err := c.Connected(op); err != nil {
		return 0, err
	}
	placed := core.Access{WordOffset: -1, Lends: a.lends}
	if err := t.resolve(a, &placed); err != nil {
		return 0, c.Label(err)
	}
	work := &placed.Access
	c.Pairwise(a.op, a.peer, work.Bytes)
	if work.Bytes > 0 && a.local.gpu != c.OnGPU() { // no kernel reaches the host's memory
		if !c.Near(a.peer) {
			return 0, c.Span().AccessHost(ctx, a.op, a.peer, &placed)
		}
		if err := c.CopyAndWait(ctx, op, work.Dst, work.Src, int(work.Bytes)); err != nil || work.Word == nil {
			return 0, err
		}
		work.Dst, work.Src, work.Bytes = nil, nil, 0
	}
	if span := c.Span(); span != nil {
		return span.Access(ctx, a.op, a.peer, &placed, a.wait)
	}
	if a.wait {
		return c.Access(ctx, a.op, a.peer, work, !a.copies())
	}
	return 0, c.QueueAccess(ctx, a.op, a.peer, work)
}
