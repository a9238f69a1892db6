package plait_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/moecheck"
	"github.com/plait-comm/plait/internal/ranktest"
	"github.com/plait-comm/plait/internal/sys/libcuda"
	"github.com/plait-comm/plait/internal/testenv"
)

// A script is one rank's steps in a test. Its first error ends the rank.
type script struct {
	*plait.Team
	ctx   context.Context
	world *plait.World
}

type scriptFailure struct{ error }

func scripted(steps func(s *script)) ranktest.Rank {
	return func(ctx context.Context, world *plait.World) (err error) {
		defer func() {
			switch r := recover().(type) {
			case nil:
			case scriptFailure:
				err = r.error
			default:
				panic(r)
			}
		}()
		steps(&script{world.Team(), ctx, world})
		return nil
	}
}

// bothWays runs a script on every device, with ranks as goroutines and as processes.
func bothWays(t *testing.T, ranks int, steps func(s *script)) {
	ranktest.Everywhere(t, func(t *testing.T, d ranktest.Device) {
		goroutinesAndProcesses(t, d, ranks, func(*testing.T) ranktest.Rank { return scripted(steps) })
	})
}

func (s *script) do(errs ...error) {
	if err := errors.Join(errs...); err != nil {
		panic(scriptFailure{err})
	}
}

func (s *script) expect(holds bool, format string, args ...any) {
	if !holds {
		s.do(fmt.Errorf("rank %d: %s", s.Rank(), fmt.Sprintf(format, args...)))
	}
}

func (s *script) word(value uint64, err error) uint64 {
	s.do(err)
	return value
}

func (s *script) alloc(size int) plait.Buffer {
	b, err := s.Alloc(s.ctx, size, 0)
	s.do(err)
	return b
}

func (s *script) read(m plait.Memory) []byte {
	got := make([]byte, m.Len())
	s.do(s.Copy(s.ctx, plait.HostMemory(got), m))
	return got
}

func (s *script) words(m plait.Memory) []uint64 {
	got := make([]uint64, m.Len()/8)
	s.do(s.Copy(s.ctx, plait.HostMemory(got), m))
	return got
}

func (s *script) write(m plait.Memory, data []byte) { s.do(s.Copy(s.ctx, m, plait.HostMemory(data))) }

// meet is a barrier that leaves no kernel waiting on a GPU, where it could hold up a
// peer's call of the driver.
func (s *script) meet() {
	s.do(s.Quiet(s.ctx))
	_, err := s.Share(s.ctx, nil)
	s.do(err)
}

// rounds returns fewer between islands, where each takes longer, and fewest on the slow wires.
func (s *script) rounds(inAnIsland int) int {
	path, err := s.world.Path((s.Rank() + s.Size()/2) % s.Size())
	s.do(err)
	return max(inAnIsland/map[string]int{"shm": 1, "tcp": 5, "fabric": 50, "verbs": 50}[path.Transport], 4)
}

func (s *script) next() int     { return (s.Rank() + 1) % s.Size() }
func (s *script) previous() int { return (s.Rank() + s.Size() - 1) % s.Size() }

func noise(size int, seeds ...int) []byte {
	var seed [32]byte
	for i, n := range seeds {
		binary.LittleEndian.PutUint64(seed[8*i:], uint64(n))
	}
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(seed).Read(data)
	return data
}

// A transfer is a size and two offsets.
type transfer struct{ size, local, remote int }

// transfers has every way in which two ranges can align, at sizes around a vector's.
var transfers = []transfer{
	{0, 0, 0}, {1, 3, 3}, {5, 13, 29}, {15, 0, 16}, {16, 0, 0}, {100, 1, 2}, {1001, 2, 6}, {4099, 7, 23}, {40000, 16, 32},
}

// checkTransfer has put write to the next rank and get read from it. No other byte may change.
func (s *script) checkTransfer(remote, local plait.Buffer, c transfer, put, get func(plait.Memory)) {
	span := c.size + 64
	near, far := local.Slice(0, span), remote.Slice(0, span)
	s.write(near, noise(span, s.Rank(), c.size))
	s.write(far, noise(span, s.Rank(), c.size, 1))
	s.meet()
	put(local.Slice(c.local, c.local+c.size))
	s.meet()
	want := noise(span, s.Rank(), c.size, 1)
	copy(want[c.remote:], noise(span, s.previous(), c.size)[c.local:][:c.size])
	s.expect(bytes.Equal(s.read(far), want), "put %+v went wrong", c)

	s.write(near, make([]byte, span))
	get(local.Slice(c.local, c.local+c.size))
	clear(want)
	copy(want[c.local:], noise(span, s.Rank(), c.size)[c.local:][:c.size])
	s.expect(bytes.Equal(s.read(near), want), "get %+v went wrong", c)
	s.meet()
}

func TestPutAndGet(t *testing.T) {
	bothWays(t, 3, func(s *script) {
		remote, local := s.alloc(3<<20), s.alloc(3<<20)
		for i, c := range append(slices.Clone(transfers), transfer{64 << 10, 0, 0}, transfer{64<<10 + 1, 1, 2}, transfer{2<<20 + 77, 5, 9}) {
			put, get := s.Put, s.Get
			if i%2 == 1 {
				put, get = s.QueuePut, s.QueueGet
			}
			s.checkTransfer(remote, local, c,
				func(m plait.Memory) { s.do(put(s.ctx, s.next(), remote.At(c.remote), m)) },
				func(m plait.Memory) { s.do(get(s.ctx, s.next(), remote.At(c.remote), m)) })
		}
	})
}

func TestCallsThatWaitTakeHostMemory(t *testing.T) {
	bothWays(t, 2, func(s *script) {
		b, got := s.alloc(1008), make([]byte, 1000)
		s.do(s.PutSignal(s.ctx, s.next(), b.At(8), plait.HostMemory(noise(1000, s.Rank())), b.At(0), plait.Set(7)))
		s.expect(s.word(s.WaitUntil(s.ctx, s.previous(), b.At(0), plait.NotEqual(0))) == 7, "the signal is not 7")
		s.do(s.Get(s.ctx, s.Rank(), b.At(8), plait.HostMemory(got)))
		s.expect(bytes.Equal(got, noise(1000, s.previous())), "the bytes differ")
		s.meet()
	})
}

// An updateCase is an update, its number and operands in testdata/header.cu, and what it
// leaves in the word that the case before left.
type updateCase struct {
	update                 plait.Update
	choice                 int32
	value, expected, after uint64
}

const high = 1 << 63

var updateCases = []updateCase{
	{plait.Set(high | 12), 1, high | 12, 0, high | 12},
	{plait.Fetch(), 0, 0, 0, high | 12},
	{plait.Add(1 << 32), 2, 1 << 32, 0, high | 1<<32 | 12},
	{plait.Add(-13), 2, math.MaxUint64 - 12, 0, high | math.MaxUint32},
	{plait.And(high | 1<<40 | 6), 3, high | 1<<40 | 6, 0, high | 6},
	{plait.Or(1<<40 | 3), 4, 1<<40 | 3, 0, high | 1<<40 | 7},
	{plait.Xor(high | 9), 5, high | 9, 0, 1<<40 | 14},
	{plait.CompareSwap(14, 1), 6, 1, 14, 1<<40 | 14},
	{plait.CompareSwap(1<<40|14, math.MaxUint64), 6, math.MaxUint64, 1<<40 | 14, math.MaxUint64},
	{plait.Add(1), 2, 1, 0, 0},
}

func TestUpdates(t *testing.T) {
	bothWays(t, 2, func(s *script) {
		b, fetched := s.alloc(24), s.alloc(8)
		var before uint64
		for i, c := range updateCases {
			s.do(s.QueueAtomic(s.ctx, s.next(), b.At(0), c.update, plait.Memory{}), s.QueueAtomic(s.ctx, s.next(), b.At(8), c.update, fetched.Memory))
			old := []uint64{s.word(s.Atomic(s.ctx, s.next(), b.At(16), c.update)), s.words(fetched.Memory)[0]}
			s.expect(old[0] == before && old[1] == before, "update %d found %#x, want %#x", i, old, before)
			after := make([]uint64, 3)
			s.do(s.Get(s.ctx, s.next(), b.At(0), plait.HostMemory(after)))
			s.expect(slices.Equal(after, []uint64{c.after, c.after, c.after}), "update %d left %#x, want %#x", i, after, c.after)
			before = c.after
		}
		s.meet()
	})
}

// Each rank takes tickets from one counter, and increments another under a lock that is
// made of a compare-and-swap, with a plain get and put.
func TestAtomicsFromAllRanksAtOnce(t *testing.T) {
	const ranks, counter, lock, guarded, bits = 4, 0, 8, 16, 24
	bothWays(t, ranks, func(s *script) {
		rounds := s.rounds(2000)
		if s.world.Device().GPU {
			rounds = 20
		}
		b, tickets := s.alloc(32), s.alloc(8*ranks*rounds)
		own := tickets.Slice(8*rounds*s.Rank(), 8*rounds*(s.Rank()+1))
		for i := range rounds {
			s.do(s.QueueAtomic(s.ctx, 0, b.At(counter), plait.Add(1), own.Slice(8*i, 8*i+8)),
				s.QueueAtomic(s.ctx, 0, b.At(bits), plait.Xor(1<<s.Rank()), plait.Memory{}))
		}
		for range rounds / 4 {
			for s.word(s.Atomic(s.ctx, 1, b.At(lock), plait.CompareSwap(0, 1))) != 0 {
				continue
			}
			value := []uint64{0}
			s.do(s.Get(s.ctx, 2, b.At(guarded), plait.HostMemory(value)))
			value[0]++
			s.do(s.Put(s.ctx, 2, b.At(guarded), plait.HostMemory(value)), s.QueueAtomic(s.ctx, 1, b.At(lock), plait.Set(0), plait.Memory{}))
		}
		if s.Rank() != 0 {
			s.do(s.QueuePut(s.ctx, 0, tickets.At(8*rounds*s.Rank()), own))
		}
		s.meet()
		s.expect(s.word(s.Atomic(s.ctx, 2, b.At(guarded), plait.Fetch())) == uint64(rounds/4*ranks), "the lock let two ranks in")
		s.expect(s.word(s.Atomic(s.ctx, 0, b.At(bits), plait.Fetch())) == 0, "a flip was lost")
		if s.Rank() == 0 {
			for i, ticket := range slices.Sorted(slices.Values(s.words(tickets.Memory))) {
				s.expect(ticket == uint64(i), "ticket %d is %d", i, ticket)
			}
		}
		s.meet()
	})
}

// A conditionCase is a condition on a word, its number in testdata/header.cu, values
// that must not end a wait for it, and one that must.
type conditionCase struct {
	condition plait.Condition
	choice    int32
	fails     []uint64
	holds     uint64
}

const pivot = high - 1

var conditionCases = []conditionCase{
	{plait.Equal(pivot), 0, []uint64{pivot - 1, pivot + 1}, pivot},
	{plait.NotEqual(pivot), 1, []uint64{pivot}, pivot - 1}, {plait.NotEqual(pivot), 1, []uint64{pivot}, pivot + 1},
	{plait.Above(pivot), 2, []uint64{0, pivot}, math.MaxUint64},
	{plait.AtLeast(pivot), 3, []uint64{pivot - 1}, pivot}, {plait.AtLeast(pivot), 3, []uint64{0}, pivot + 1},
	{plait.Below(pivot), 4, []uint64{pivot + 1, pivot}, pivot - 1},
	{plait.AtMost(pivot), 5, []uint64{pivot + 1}, pivot}, {plait.AtMost(pivot), 5, []uint64{math.MaxUint64}, 0},
}

// Every rank sends to every other in each round, and all add to one signal. Sizes lie on
// both sides of the most that one launch copies. Nothing but signals holds a sender back
// from overwriting a message.
func TestMessagesUnderContention(t *testing.T) {
	const ranks, slot, arrived, consumed = 4, 80 << 10, 0, 8
	bothWays(t, ranks, func(s *script) {
		rounds := s.rounds(100)
		if s.world.Device().GPU {
			rounds = 8
		}
		inbox, outbox, signals := s.alloc(ranks*slot), s.alloc(slot), s.alloc(16)
		for round := range rounds {
			size, count := []int{8, 1000, 9000, slot}[round%4], uint64(round*(ranks-1))
			s.write(outbox.Slice(0, size), noise(size, s.Rank(), round))
			s.do(s.QueueWaitUntil(s.ctx, plait.AnyRank, signals.At(consumed), plait.AtLeast(count)))
			for i := 1; i < ranks; i++ {
				s.do(s.QueuePutSignal(s.ctx, (s.Rank()+i)%ranks, inbox.At(s.Rank()*slot), outbox.Slice(0, size), signals.At(arrived), plait.Add(1)))
			}
			s.word(s.WaitUntil(s.ctx, plait.AnyRank, signals.At(arrived), plait.Equal(count+ranks-1)))
			for i := 1; i < ranks; i++ {
				from := (s.Rank() + i) % ranks
				s.expect(bytes.Equal(s.read(inbox.Slice(from*slot, from*slot+size)), noise(size, from, round)), "message %d of rank %d differs", round, from)
			}
			for i := 1; i < ranks; i++ {
				s.do(s.QueueAtomic(s.ctx, (s.Rank()+i)%ranks, signals.At(consumed), plait.Add(1), plait.Memory{}))
			}
		}
		s.meet()
	})
}

// Each replay moves every rank's message one place round the ring. A wait's value is
// fixed in a graph, so the waiter takes each signal off its word again.
func TestAccessesReplayInAGraph(t *testing.T) {
	const ranks, replays, small, size, arrived, room = 3, 20, 1000, 100 << 10, 0, 8
	bothWays(t, ranks, func(s *script) {
		held, inbox, signals := s.alloc(size), s.alloc(size), s.alloc(16)
		s.write(held.Memory, noise(size, s.Rank()))
		take := func(from, word int, count int64) error {
			return errors.Join(s.QueueWaitUntil(s.ctx, from, signals.At(word), plait.AtLeast(uint64(count))),
				s.QueueAtomic(s.ctx, s.Rank(), signals.At(word), plait.Add(-count), plait.Memory{}))
		}
		graph, err := moecheck.Capture(s.world, libcuda.CaptureThreadLocal, func() error {
			if s.world.Device().GPU {
				_, err := s.Atomic(s.ctx, s.Rank(), signals.At(arrived), plait.Add(100))
				s.expect(errors.Is(err, plait.ErrInvalid), "a call that waits was captured: %v", err)
			}
			return errors.Join(
				s.QueuePutSignal(s.ctx, s.next(), inbox.At(0), held.Slice(0, small), signals.At(arrived), plait.Add(1)), s.Fence(s.ctx),
				s.QueuePutSignal(s.ctx, s.next(), inbox.At(small), held.Slice(small, size), signals.At(arrived), plait.Add(1)),
				take(s.previous(), arrived, 2), s.QueueGet(s.ctx, s.Rank(), inbox.At(0), held.Memory),
				s.QueueAtomic(s.ctx, s.previous(), signals.At(room), plait.Add(1), plait.Memory{}), take(s.next(), room, 1))
		})
		s.do(err)
		s.meet()
		for range replays {
			s.do(graph.Replay())
		}
		s.meet()
		s.do(graph.Close())
		s.expect(bytes.Equal(s.read(held.Memory), noise(size, (s.Rank()+(ranks-1)*replays)%ranks)), "the wrong message is here")
		s.expect(slices.Equal(s.words(signals.Memory), []uint64{0, 0}), "signals are left")
	})
}

func TestAccessesOnASubteam(t *testing.T) {
	ranktest.Everywhere(t, func(t *testing.T, d ranktest.Device) {
		d.Run(t, 3, scripted(func(s *script) {
			self, everyones := s.Rank(), s.alloc(8)
			pair, err := s.Split(s.ctx, self%2*-1, -self) // ranks 2 and 0, in that order
			if s.do(err); pair != nil {
				p := &script{pair, s.ctx, s.world}
				ours := p.alloc(8)
				s.do(p.PutSignal(s.ctx, p.next(), ours.At(0), plait.HostMemory([]uint64{uint64(self)}), everyones.At(0), plait.Set(1)))
				s.word(s.WaitUntil(s.ctx, 2-self, everyones.At(0), plait.Equal(1)))
				s.expect(p.words(ours.Memory)[0] == uint64(2-self), "the put went astray")
				s.expect(s.word(s.Atomic(s.ctx, 2-self, ours.At(0), plait.Fetch())) == uint64(self), "the world's team reads another word")
				ranktest.Want(t, s.QueueAtomic(s.ctx, 1, ours.At(0), plait.Set(1), plait.Memory{}), plait.ErrInvalid, "rank 1 is not in the team")
				s.do(pair.Close(s.ctx))
				ranktest.Want(t, s.QueueAtomic(s.ctx, self, ours.At(0), plait.Set(1), plait.Memory{}), plait.ErrClosed, "freed")
			}
			s.meet()
			s.expect(s.words(everyones.Memory)[0] == uint64(1-self%2), "the signal went astray")
		}))
	})
}

func TestAccessesAllocateNothing(t *testing.T) {
	if testenv.Race() {
		t.Skip("the race detector allocates")
	}
	d := ranktest.Device{Config: plait.Config{Device: "host"}}
	d.Run(t, 1, scripted(func(s *script) {
		b := s.alloc(256)
		allocations := testing.AllocsPerRun(100, func() {
			s.do(s.PutSignal(s.ctx, 0, b.At(8), b.Slice(128, 192), b.At(0), plait.Add(1)), s.QueueGet(s.ctx, 0, b.At(8), b.Slice(128, 192)))
			s.word(s.WaitUntil(s.ctx, 0, b.At(0), plait.Above(0)))
			s.word(s.Atomic(s.ctx, 0, b.At(0), plait.Fetch()))
		})
		s.expect(allocations == 0, "%v allocations", allocations)
	}))
}
