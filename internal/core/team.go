package core

import (
	"context"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/plait-comm/plait/internal/bootstrap"
	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/fault"
	"github.com/plait-comm/plait/internal/heap"
	"github.com/plait-comm/plait/internal/observe"
)

// Team is a set of ranks and the queue on which this one works with them.
//
// A call begins with Enter, EnterLocal or EnterToWait and ends with Leave. Methods that can
// fail or that touch the heap or queue are for use in between. Ranks have the
// team's numbers, in errors too until they have been through Label.
type Team struct {
	world                         *World
	id                            uint64 // the same on all members, and 0 for the world's team
	members                       []int  // their numbers in the world
	rank                          int
	apart                         *lack // nil if the members are in one island
	span                          *Span // nil unless they are not, and wires join them
	group                         *bootstrap.Group
	heap                          *heap.Heap
	status                        *device.Status // the queue's
	header                        device.Team
	defaultChannels, mostChannels int

	// How far this rank has come, for answerProgress.
	gathers         atomic.Uint64
	kernels         uint64 // published
	lastOp          atomic.Int32
	captured, split bool // kernels misses some calls: for good, and since the last gather

	lag *device.Lag
	row *observe.Row // or nil, unless the world is traced

	mu        sync.Mutex
	closed    string // what was closed, if the team is: "team" or "world"
	queue     device.Queue
	ownStream uintptr
	exchanges int32
	mask      *Mask // or nil
	barrier   device.Barrier
	signal    device.Signal
	counting  device.Count
	tallying  bool         // see TakeTally
	awaits    bool         // the queue may hold one-sided waits
	refusal   *fault.Error // why this rank is refusing a call
	bindings  []binding
	cleanups  []*func() error
	history   observe.History
}

// World returns the world that the team is part of.
func (t *Team) World() *World { return t.world }

// Rank returns this rank's index.
func (t *Team) Rank() int { return t.rank }

// Size returns the number of ranks.
func (t *Team) Size() int { return len(t.members) }

// Device describes this rank's device.
func (t *Team) Device() device.Info { return t.world.Device() }

// OnGPU reports whether the team works in GPU memory.
func (t *Team) OnGPU() bool { return t.world.gpu }

// Channels returns how many channels an operation gets by default, and at most.
// They are the same on all ranks.
func (t *Team) Channels() (standard, most int) { return t.defaultChannels, t.mostChannels }

// TakeTurns lets kernels have a whole shared GPU. The caller must then see to it
// that none ever waits for a peer's, which could not start.
func (t *Team) TakeTurns() {
	if t.OnGPU() {
		t.mostChannels = min(t.Device().Processors, device.MaxChannels)
	}
}

// Heap returns the team's view of the heap. Its address arithmetic may be used at any time.
func (t *Team) Heap() *heap.Heap { return t.heap }

// Own returns the address of an offset in this rank's heap.
func (t *Team) Own(offset int) unsafe.Pointer { return t.heap.Own(offset) }

// Queue returns the queue.
func (t *Team) Queue() device.Queue { return t.queue }

// Status returns where the team's kernels report.
func (t *Team) Status() *device.Status { return t.status }

// TakeTally keeps the status's tally for one route until FreeTally. It reports false if another has it.
func (t *Team) TakeTally() bool {
	free := !t.tallying
	t.tallying = true
	return free
}

// FreeTally undoes TakeTally.
func (t *Team) FreeTally() { t.tallying = false }

// NextExchange numbers an exchange, the same way on all ranks.
func (t *Team) NextExchange() int32 {
	t.exchanges++
	return t.exchanges
}

// EnterLocal begins a call that needs no peer, and so works in a failed world. Reports and traces leave it out.
func (t *Team) EnterLocal(op string) error {
	t.mu.Lock()
	if what := t.closed; what != "" {
		t.mu.Unlock()
		return t.locate(fault.New(op, fault.ErrClosed, "rank %d has closed its %s", t.world.rank, what))
	}
	return nil
}

// EnterToWait is EnterLocal for a call that may wait for queued work, and that they show.
func (t *Team) EnterToWait(op string) error {
	if err := t.EnterLocal(op); err != nil {
		return err
	}
	if t.history.Begin(op); t.row != nil {
		t.row.Begin(op)
	}
	return nil
}

// Enter begins a call, unless the world has failed or ctx has ended.
func (t *Team) Enter(ctx context.Context, op string) error {
	if err := t.EnterLocal(op); err != nil {
		return err
	}
	var err error
	if t.suspect() {
		err = t.kernelFailure(ctx)
	}
	if err == nil {
		err = t.world.Err()
	}
	if err == nil && ctx.Err() != nil {
		err = t.world.fail(t.cancelled(ctx, op))
	}
	if err != nil {
		t.Leave()
	} else if t.history.Begin(op); t.row != nil {
		t.row.Begin(op)
	}
	return err
}

// Leave ends a call.
func (t *Team) Leave() {
	if t.row != nil {
		t.row.End()
	}
	t.history.End()
	t.mu.Unlock()
}

// Fail ends the world on every rank, and returns its first failure.
func (t *Team) Fail(op string, err error) error { return t.world.fail(fault.From(op, t.Label(err))) }

// Run queues a kernel whose Message is set. On the host it has then run.
func (t *Team) Run(ctx context.Context, k device.Kernel, channels int) error {
	if t.apart != nil {
		return t.OneIsland(k.Header().Message.Call.Op.String())
	}
	return t.run(ctx, k, channels)
}

func (t *Team) run(ctx context.Context, k device.Kernel, channels int) error {
	header := k.Header()
	if header.Status != t.status { // the arguments are new
		t.header.Message = header.Message
		*header = t.header
	}
	header.Channels, header.Relief = int32(channels), t.world.relief
	if _, pairwise := k.(*device.Signal); !pairwise {
		if err := t.count(k, &header.Message.Call); err != nil {
			return t.Fail(header.Message.Call.Op.String(), err)
		}
	}
	return t.start(ctx, k)
}

// start queues a kernel whose header is set.
func (t *Team) start(ctx context.Context, k device.Kernel) error {
	if err := t.queue.Run(ctx, k); err != nil {
		return t.Fail(k.Header().Message.Call.Op.String(), err)
	}
	if t.history.Queued(); t.suspect() {
		return t.kernelFailure(ctx)
	}
	return nil
}

// Eager returns an error while the queue is capturing a graph.
func (t *Team) Eager(op string) error {
	if !t.world.gpu {
		return nil
	}
	capturing, err := t.queue.Capturing()
	switch {
	case err != nil:
		return t.Fail(op, err)
	case capturing:
		return t.Label(fault.New(op, fault.ErrInvalid, "rank %d's stream is capturing a CUDA graph, and this call cannot be captured", t.Rank()).Blame(t.Rank()))
	}
	return nil
}

// Barrier queues a barrier.
func (t *Team) Barrier(ctx context.Context) error {
	t.barrier.Message.Call.Op = device.OpBarrier
	return t.runBarrier(ctx)
}

func (t *Team) runBarrier(ctx context.Context) error {
	if t.span != nil {
		t.span.Near.refusal = t.refusal
		return t.span.barrier(ctx, &t.barrier.Message)
	}
	return t.Run(ctx, &t.barrier, 1)
}

// Signal queues a device.Signal.
func (t *Team) Signal(ctx context.Context, op device.Op, counters heap.Block, peer int) error {
	if t.Pairwise(op, peer, 0); t.span != nil {
		return t.span.signal(ctx, op, counters.Offset, peer)
	}
	t.signal.Message.Call.Op, t.signal.Counters, t.signal.Peer = op, int64(counters.Offset), int32(peer)
	return t.Run(ctx, &t.signal, 1)
}

// CountChoices queues a device.Count, which is none of the calls that ranks compare.
func (t *Team) CountChoices(ctx context.Context, op string, k *device.Count) error {
	k.Ranks, k.Channels, k.Sums = int32(t.Size()), 1, t.counting.Sums
	t.counting = *k
	if err := t.queue.Run(ctx, &t.counting); err != nil {
		return t.Fail(op, err)
	}
	return nil
}

// Refuse takes the place of a kernel that this rank cannot run, so that its
// peers do not wait for it. If all ranks refuse, the world goes on. Otherwise
// it fails with why, since the others may have gone ahead.
func (t *Team) Refuse(ctx context.Context, op string, why error) error {
	why = t.Label(why)
	if t.Eager(op) != nil {
		return fault.From(op, why) // no peer has gone ahead in a graph that is not yet made
	}
	t.refusal = fault.From(op, why)
	defer func() { t.refusal = nil }()
	t.barrier.Message.Call.Op = device.OpRefuse
	if t.world.Err() == nil && t.runBarrier(ctx) == nil {
		_ = t.Sync(ctx, op) // later calls return any failure
	}
	t.mask.refused(t.refusal)
	return t.refusal
}

// EnterToRefuse is Enter for a call that only refuses. If that fails, masked calls still go by the refusal.
func (t *Team) EnterToRefuse(ctx context.Context, why *fault.Error) error {
	err := t.Enter(ctx, why.Op)
	if err != nil && t.EnterLocal(why.Op) == nil {
		t.mask.refused(fault.From("", t.Label(why)))
		t.Leave()
	}
	return err
}
