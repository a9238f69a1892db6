package core

import (
	"context"
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/device/host/simd"
	"github.com/plait-comm/plait/internal/fault"
	"github.com/plait-comm/plait/internal/wire"
)

// A GPU cannot wake its host cheaply, so the host polls: eagerly for as long as
// calls take, then with naps that add a hundredth to the wait at most.
const (
	pollEagerly = 10 * time.Millisecond
	longestNap  = 2 * time.Millisecond
	// grace is how long kernels get to end once they are told to, and how long a
	// peer gets to say why it failed.
	grace = time.Second
)

// pause comes between two looks at a GPU. Meanwhile its core receives for the proxy, which then only
// has to send. lively is when the wait began, or last received something.
func (t *Team) pause(lively *time.Time) {
	w, waited := t.world, time.Since(*lively)
	if waited < pollEagerly {
		switch {
		case w.gate.Load() == nil || w.wired.Err() != nil:
		case w.network.Load().Progress():
			*lively = time.Now()
		case w.tight:
			wire.YieldCore()
		}
		// Yielding wakes another thread and may move the goroutine to it, which
		// takes longer than a launch.
		if w.crowded {
			runtime.Gosched()
		}
		simd.Pause() // the core's other thread may be the peer that is late
		return
	}
	nap := unix.NsecToTimespec(int64(min(waited/100, longestNap)))
	_ = unix.Nanosleep(&nap, nil) // time.Sleep would take a millisecond
}

// drain waits until the queue is idle.
func (t *Team) drain(ctx context.Context, op string, limit time.Duration) error {
	return t.drainQueue(ctx, op, t.queue, limit)
}

func (t *Team) drainQueue(ctx context.Context, op string, queue device.Queue, limit time.Duration) error {
	// Asking a capturing stream whether it is idle would ruin the capture.
	if capturing, err := queue.Capturing(); capturing || err != nil {
		return err
	}
	start := time.Now()
	for lively := start; ; t.pause(&lively) {
		if idle, err := queue.Idle(); idle || err != nil {
			return err
		}
		if err := t.giveUp(ctx, op, time.Since(start), limit); err != nil {
			return err
		}
	}
}

func (t *Team) giveUp(ctx context.Context, op string, waited, limit time.Duration) error {
	switch {
	case ctx.Err() != nil:
		return t.cancelled(ctx, op)
	case waited > limit+grace:
		return fault.New(op, fault.ErrTimeout, "rank %d's CUDA stream is still busy after %v", t.Rank(), waited.Round(time.Second)).
			Blame(t.Rank()).Advise("look for other work that blocks the stream, or raise PLAIT_TIMEOUT")
	}
	return nil
}

// patience bounds a wait for the queue. A kernel's own deadline gives the better
// error, and starts later, once the work before it is done.
func (t *Team) patience() time.Duration { return 2 * t.world.timeout }

// Sync waits for all queued work, and returns the failure of any.
func (t *Team) Sync(ctx context.Context, op string) error {
	if err := t.Eager(op); err != nil {
		return err
	}
	var err error
	if t.mask != nil {
		err = t.mask.drain(ctx, op)
	} else {
		err = t.drain(ctx, op, t.patience())
	}
	if err != nil {
		return t.Fail(op, err)
	}
	if err := t.span.Fence(ctx, op); err != nil {
		return err
	}
	t.heap.Settle()
	if err := t.mask.failure(ctx); err != nil {
		return err
	}
	if t.suspect() {
		if err := t.kernelFailure(ctx); err != nil {
			return err
		}
	}
	t.history.Finished()
	return nil
}

// CopyAndWait copies to or from host memory, after all queued work.
func (t *Team) CopyAndWait(ctx context.Context, op string, dst, src unsafe.Pointer, size int) error {
	if err := t.Sync(ctx, op); err != nil {
		return err
	}
	if err := t.queue.Copy(dst, src, size); err != nil {
		return fault.From(op, err)
	}
	return t.Sync(ctx, op)
}

// Await waits until a queued kernel has written what arrived looks for in the status.
func (t *Team) Await(ctx context.Context, op string, arrived func() bool) error {
	start := time.Now()
	for lively := start; !arrived(); t.pause(&lively) {
		waited := time.Since(start)
		if err := t.kernelFailure(ctx); err != nil {
			return err
		}
		err := t.giveUp(ctx, op, waited, t.patience())
		if err == nil && waited > pollEagerly {
			_, err = t.queue.Idle() // the driver may have failed
		}
		if err != nil {
			return t.Fail(op, err)
		}
	}
	return nil
}

// suspect is false if kernelFailure has nothing to find. It is inlined in the paths that every call takes.
func (t *Team) suspect() bool { return t.status.Failed() != 0 || t.span != nil }

// kernelFailure fails the world if a kernel of this rank has given up.
func (t *Team) kernelFailure(ctx context.Context) error {
	w, failure := t.world, t.status.Failed()
	if failure == 0 && t.span != nil && w.gpu {
		return t.span.Near.kernelFailure(ctx)
	}
	if failure == 0 {
		return nil
	}
	if err := w.Err(); err != nil {
		return err
	}
	_ = t.drain(ctx, "", 0) // lets the kernel's other channels say who is late
	switch status := t.status; {
	case status.Mine.Op == device.OpRefuse && t.refusal != nil:
		return w.fail(t.refusal)
	case failure == device.FailAborted && ctx.Err() != nil:
		return w.fail(t.cancelled(ctx, status.Mine.Op.String()))
	case failure == device.FailPoisoned || status.Theirs.Op == device.OpRefuse:
		// The peer knows more, but may be in no call that would announce it.
		patience, done := context.WithTimeout(w.alive, grace)
		defer done()
		_ = t.group.Ask(patience, "fail", []byte{askWhy}, -1)
		<-patience.Done()
	}
	return w.fail(t.explain())
}

// explain describes the failure of the team's kernel.
func (t *Team) explain() *fault.Error {
	return fault.From("", t.Label(t.status.Explain(t.rank, t.world.timeout)))
}

// answerWhy fails the world if a kernel of this rank gave up for a reason that the
// status tells in full.
func (w *World) answerWhy() {
	var why *fault.Error
	w.mu.Lock()
	for _, t := range w.teams {
		switch status := t.status; status.Failed() {
		case 0, device.FailAborted, device.FailPoisoned:
		default:
			if status.Mine.Op != device.OpRefuse && status.Theirs.Op != device.OpRefuse {
				why = t.explain()
			}
		}
	}
	w.mu.Unlock()
	if why != nil {
		_ = w.fail(why)
	}
}

func (t *Team) cancelled(ctx context.Context, op string) *fault.Error {
	rank := t.world.rank
	return fault.From(op, t.locate(fault.New(op, ctx.Err(), "rank %d's context ended: %w", rank, context.Cause(ctx)).Blame(rank)))
}
