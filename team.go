package plait

import (
	"cmp"
	"context"

	"github.com/plait-comm/plait/internal/core"
	"github.com/plait-comm/plait/internal/fault"
)

// Team is a set of ranks that make collective calls together. Its methods number
// ranks from 0 within the team. Teams may overlap, and work at the same time.
type Team core.Team

func (t *Team) core() *core.Team { return (*core.Team)(t) }

// Rank returns this rank's index in the team.
func (t *Team) Rank() int { return t.core().Rank() }

// Size returns the number of ranks.
func (t *Team) Size() int { return t.core().Size() }

// Stream returns the CUDA stream on which work is queued, or 0 on the host. At
// first it is the team's own, which does not synchronise with the default stream.
func (t *Team) Stream() uintptr {
	if t.core().EnterLocal("stream") != nil {
		return 0
	}
	defer t.core().Leave()
	return t.core().Queue().Stream()
}

// SetStream queues further work on a CUstream or cudaStream_t of the GPU's
// primary context, after the work on the previous stream. The stream must live
// until the next SetStream or Close has returned. It may be capturing a CUDA
// graph, which is then ordered only by where it is launched.
func (t *Team) SetStream(stream uintptr) error {
	const op = "set stream"
	if err := t.core().EnterLocal(op); err != nil {
		return err
	}
	defer t.core().Leave()
	if err := t.core().Queue().SetStream(stream); err != nil {
		return fault.From(op, err)
	}
	return nil
}

// Sync waits for this rank's queued work, and returns the failure of any. Work
// that ended before the world failed is good, so Sync and Copy then still succeed.
// If queued calls have gone without a masked rank, the next Sync or Copy to the host returns [ErrPartial].
func (t *Team) Sync(ctx context.Context) error { return t.sync(ctx, "sync") }

func (t *Team) sync(ctx context.Context, op string) error {
	if err := t.core().EnterToWait(op); err != nil {
		return err
	}
	defer t.core().Leave()
	if err := t.core().Quiet(ctx, op); err != nil {
		return err
	}
	return t.core().Partial(op)
}

// Barrier waits until every rank has reached it and done all earlier work.
func (t *Team) Barrier(ctx context.Context) error {
	const op = "barrier"
	c := t.core()
	if err := c.Enter(ctx, op); err != nil {
		return err
	}
	defer c.Leave()
	if c.Connected(op) != nil {
		return c.Meet(ctx, op)
	}
	return t.queueAndWait(ctx, op, func() error { return c.Barrier(ctx) })
}

// queueAndWait is for a team that is entered. It queues nothing during a capture, since it could not wait.
func (t *Team) queueAndWait(ctx context.Context, op string, queue func() error) error {
	err := t.core().Eager(op)
	if err == nil {
		err = queue()
	}
	if err != nil {
		return err
	}
	return t.core().Quiet(ctx, op)
}

// QueueBarrier is Barrier in stream order: later work waits, the caller does not.
func (t *Team) QueueBarrier(ctx context.Context) error {
	if err := t.core().Enter(ctx, "barrier"); err != nil {
		return err
	}
	defer t.core().Leave()
	return t.core().Barrier(ctx)
}

// MaxNote is the size of the largest note that [Team.Share] takes.
const MaxNote = 1 << 20

// Share returns every rank's note, by rank. It is collective and meant for
// set-up: it waits for the peers, but not for queued work.
func (t *Team) Share(ctx context.Context, note []byte) ([][]byte, error) {
	const op = "share"
	if err := t.core().Enter(ctx, op); err != nil {
		return nil, err
	}
	defer t.core().Leave()
	var invalid error
	if len(note) > MaxNote {
		invalid = fault.New(op, ErrInvalid, "the note has %d bytes, and the most is %d", len(note), MaxNote)
	}
	if err := t.core().Agree(ctx, op, invalid); err != nil {
		return nil, err
	}
	return t.core().Share(ctx, op, note)
}

// Copy copies src to dst, which have one size and do not overlap. Either may be
// a peer's buffer, or host memory. Between GPU memories it is queued; if either
// is host memory, it waits for earlier work and is done when it returns. Unlike a
// put, a queued copy is made even if a wait before it fails.
func (t *Team) Copy(ctx context.Context, dst, src Memory) error {
	const op = "copy"
	c := t.core()
	if err := c.EnterToWait(op); err != nil {
		return err
	}
	defer c.Leave()
	switch {
	case dst.size != src.size || dst.size < 0:
		return fault.New(op, ErrInvalid, "the source has %d bytes and the destination %d", src.size, dst.size)
	case dst.size == 0:
		return nil
	}
	if err := cmp.Or(t.checkLocal(op, dst, true), t.checkLocal(op, src, true)); err != nil {
		return err
	}
	if !dst.gpu || !src.gpu {
		if err := c.CopyAndWait(ctx, op, dst.at, src.at, dst.size); err != nil || dst.gpu {
			return err
		}
		return c.Partial(op)
	}
	if err := c.Queue().Copy(dst.at, src.at, dst.size); err != nil {
		return fault.From(op, err)
	}
	return nil
}

func (t *Team) checkRank(op string, rank int) error {
	if rank < 0 || rank >= t.Size() {
		return fault.New(op, ErrInvalid, "there is no rank %d in a team of %d", rank, t.Size())
	}
	return nil
}
