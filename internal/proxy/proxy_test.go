package proxy

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"go.uber.org/goleak"

	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/fault"
	"github.com/plait-comm/plait/internal/heap"
	"github.com/plait-comm/plait/internal/network"
	"github.com/plait-comm/plait/internal/wire"
	"github.com/plait-comm/plait/internal/wire/wiretest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// Rounds of puts with a signal, gets and fetches go several times round the ring and the windows.
func TestRecordsTakeEffectInOrder(t *testing.T) {
	for _, c := range []struct {
		reach Reach
		ranks int
	}{{Staged, 2}, {Staged, 4096}, {Direct, 2}, {DirectWithFlush, 2}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			open := wiretest.NewNetwork(1).Open
			if c.reach == DirectWithFlush {
				open = (&unordered{}).wrap(open)
			}
			gpus := newGPUs(t, 2, c.ranks, c.reach, open)
			start(gpus)
			a, b, source := gpus[0], gpus[1], rand.NewChaCha8([32]byte{})
			random, moved := rand.New(source), int64(0)
			for round := uint64(1); round <= 30; round++ {
				sent := a.memory[8:][:a.piece*(1+random.IntN(32))-random.IntN(100)]
				_, _ = source.Read(sent)
				for at := 0; at < len(sent); {
					size := min(len(sent)-at, []int{a.piece, 1 + random.IntN(a.piece)}[random.IntN(2)])
					put, data := device.Record{Kind: device.RecordPut, Peer: 1, Offset: int64(64 + at), Bytes: int64(size)}, sent[at:][:size]
					if c.reach != Staged && random.IntN(2) == 0 {
						put.Kind, put.Source, data = device.RecordLend, int64(8+at), nil
					}
					a.write(2, put, data, b)
					at += size
				}
				a.write(2, add(1, 0), nil, b)
				if await(t, func() bool { return b.word(0) == round }, b); !bytes.Equal(b.memory[64:][:len(sent)], sent) {
					t.Fatalf("in round %d the signal came before the data", round)
				}

				size := min(len(sent), a.piece)
				got, gotTag := a.write(2, device.Record{Kind: device.RecordGet, Peer: 1, Offset: 64, Bytes: int64(size)}, nil, b)
				fetch := add(1, 8)
				fetch.Kind, fetch.Bytes = device.RecordFetch, 8
				old, oldTag := a.write(2, fetch, nil, b)
				await(t, func() bool {
					return atomic.LoadUint64(&old.Tag) == oldTag+device.TagAnswered && atomic.LoadUint64(&got.Tag) == gotTag+device.TagAnswered
				}, b)
				if !bytes.Equal(unsafe.Slice((*byte)(payload(got)), size), sent[:size]) || *(*uint64)(payload(old)) != round-1 {
					t.Fatalf("round %d has wrong answers", round)
				}
				if freed := atomic.LoadUint64(&a.porch.Freed[2]); freed > gotTag-a.key {
					t.Fatalf("the ring is free up to %d, past an answer at %d", freed, gotTag-a.key)
				}
				atomic.StoreUint64(&got.Tag, gotTag+device.TagReleased)
				atomic.StoreUint64(&old.Tag, oldTag+device.TagReleased)
				moved += int64(len(sent) + size)
			}
			if await(t, a.land(2, 1), b); a.Sent(1) != [channels]int64{2: moved} {
				t.Errorf("%v bytes are counted, of %d", a.Sent(1), moved)
			}
		})
	}
}

// unordered is a wire to GPUs that see a NIC's writes only once it has read from them.
type unordered struct {
	regions sync.Map // by token
}

func (u *unordered) wrap(open func(wire.Config) (wire.Endpoint, error)) func(wire.Config) (wire.Endpoint, error) {
	return func(c wire.Config) (wire.Endpoint, error) {
		e, err := open(c)
		return unorderedEndpoint{e, u}, err
	}
}

type unorderedEndpoint struct {
	wire.Endpoint
	*unordered
}

func (e unorderedEndpoint) Register(m wire.Memory) (wire.Region, error) {
	region, err := e.Endpoint.Register(m)
	if err == nil && m.GPU != 0 {
		e.regions.Store(region.Key().Token, unsafe.Add(m.At, -int(region.Key().Base)))
	}
	return region, err
}

func (e unorderedEndpoint) Dial(ctx context.Context, n int, exchange func([]byte) ([]byte, error)) (wire.Link, error) {
	link, err := e.Endpoint.Dial(ctx, n, exchange)
	return oneChannel{link, &unorderedChannel{Channel: link.Channel(0), unordered: e.unordered}}, err
}

type oneChannel struct {
	wire.Link
	channel wire.Channel
}

func (l oneChannel) Channel(int) wire.Channel { return l.channel }

type unorderedChannel struct {
	wire.Channel
	*unordered
	held []func()
}

func (c *unorderedChannel) Post(batch []wire.Request) (int, error) {
	r := batch[0]
	if base, onGPU := c.regions.Load(r.Token); onGPU && r.Op == wire.Put {
		dst, data := unsafe.Add(base.(unsafe.Pointer), r.Address), bytes.Clone(unsafe.Slice((*byte)(r.Local), r.Size))
		c.held, r.Size = append(c.held, func() { copy(unsafe.Slice((*byte)(dst), len(data)), data) }), 0
	} else if onGPU && r.Op == wire.Get {
		for _, write := range c.held {
			write()
		}
		c.held = nil
	}
	return c.Channel.Post([]wire.Request{r})
}

// More updates than there are deliveries wait for a GPU that is busy. Its kernels hear that the sender
// has left only once they have served all.
func TestABusyGPULosesNothing(t *testing.T) {
	const updates = 2*device.MaxDeliveries + 5
	gpus := newGPUs(t, 2, 2, Staged, wiretest.NewNetwork(2).Open)
	a, b := gpus[0], gpus[1]
	for range updates {
		a.write(0, add(1, 0), nil)
	}
	end := a.reserved[0]
	landed := a.land(0, 1)
	start(gpus)
	await(t, func() bool {
		return atomic.LoadUint64(&b.countsOf(0).written) == end && b.asked.Load() > 0 && atomic.LoadUint32(&b.porch.Overdue) != 0
	})
	b.Proxy.Left(0)
	gone := func() bool { return atomic.LoadUint32(&b.porch.Gone[0]) == 1 }
	if time.Sleep(5 * time.Millisecond); gone() || landed() {
		t.Fatal("the updates count as served")
	}
	if await(t, gone, b); b.word(0) != updates {
		t.Errorf("%d of %d updates came before the goodbye", b.word(0), updates)
	}
	await(t, landed)
}

func TestABusyGPUHoldsUpNoLandingOnAnother(t *testing.T) {
	for _, reach := range []Reach{Staged, Direct} {
		gpus := newGPUs(t, 4, 4, reach, wiretest.NewNetwork(6).Open)
		a := gpus[0]
		start(gpus)
		a.write(0, add(1, 0), nil)
		busy := a.land(0, 1)
		a.write(0, device.Record{Kind: device.RecordPut, Peer: 2, Offset: 8, Bytes: 1}, []byte{7})
		if await(t, a.land(0, 2), gpus[2]); gpus[2].word(8) != 7 || busy() {
			t.Errorf("the put has brought %d, or the update counts as landed", gpus[2].word(8))
		}
		await(t, a.land(0, 3))
		await(t, busy, gpus[1])
	}
}

func TestWritesToARankThatLeftAreDropped(t *testing.T) {
	gpus := newGPUs(t, 2, 2, Staged, wiretest.NewNetwork(3).Open)
	a, piece := gpus[0], make([]byte, device.MaxPiece)
	start(gpus)
	a.write(1, add(1, 0), nil)
	await(t, a.land(1, 1), gpus[1])
	a.net.Left(1)
	a.Proxy.Left(1)
	for range 2 * device.RingBytes / len(piece) {
		a.write(1, device.Record{Kind: device.RecordPut, Peer: 1, Bytes: int64(len(piece))}, piece)
	}
	await(t, a.land(1, 1))
	a.write(1, device.Record{Kind: device.RecordGet, Peer: 1, Bytes: 8}, nil)
	if await(t, func() bool { return atomic.LoadUint32(&a.porch.Stopped) != 0 }); !errors.Is(*a.failure.Load(), fault.ErrPeerLost) {
		t.Errorf("a read from it gives %v", *a.failure.Load())
	}
}

// loseRanks has a GPU's network lose ranks, and returns them as bits.
func (g *gpu) loseRanks(timeout time.Duration) *atomic.Uint32 {
	lost := new(atomic.Uint32)
	g.net.Timeout, g.net.Lose = timeout, func(rank int) { lost.Or(1 << rank); g.net.Left(rank); g.Proxy.Left(rank) }
	return lost
}

// Ranks 2 to 7 live and serve nothing. Once they are lost, their windows are not overrun, and what waited behind them
// goes on. That takes one timeout for all, and none if they are unwanted.
func TestRanksThatHoldUpARingAreLost(t *testing.T) {
	const ranks = 8
	for _, unwanted := range []bool{false, true} {
		gpus := newGPUs(t, ranks, 64, Staged, wiretest.NewNetwork(4).Open)
		a, timeout := gpus[0], 500*time.Millisecond
		lost, piece, limit := a.loseRanks(timeout), make([]byte, a.piece), 4*timeout
		if unwanted {
			a.net.Timeout = 4 * time.Second
			for rank := 2; rank < ranks; rank++ {
				a.net.Unwant(rank, 1)
			}
			limit = a.net.Timeout
		}
		start(gpus[:2])
		began := time.Now()
		for range 2 * a.window / len(piece) {
			for rank := int32(2); rank < ranks; rank++ {
				a.write(0, device.Record{Kind: device.RecordPut, Peer: rank, Bytes: int64(len(piece))}, piece)
			}
		}
		a.write(0, add(1, 0), nil)
		if await(t, func() bool { return gpus[1].word(0) == 1 }, gpus[1]); time.Since(began) > limit {
			t.Errorf("with a timeout of %v, the ring was held up for %v", a.net.Timeout, time.Since(began))
		}
		if written := atomic.LoadUint64(&gpus[2].countsOf(0).written); lost.Load() != 1<<ranks-4 || written > uint64(a.window) {
			t.Errorf("ranks %08b are lost, and rank 2 has got %d bytes in a window of %d", lost.Load(), written, a.window)
		}
	}
}

// The mesh fails with the world, which may be while a second exchange connects.
func TestAFailedConnectLosesNoRank(t *testing.T) {
	gpus := newGPUs(t, 2, 2, Staged, wiretest.NewNetwork(4).Open)
	a, to := gpus[0], network.Target{Rank: 1}
	lost := a.loseRanks(time.Minute)
	start(gpus)
	if err := a.Connect(t.Context(), to, heap.Block{}); err != nil {
		t.Fatal(err)
	}
	a.net.Mesh.Announce(fault.New("test", fault.ErrPeerLost, "on purpose"))
	if err := a.net.Connect(t.Context(), to, 0, 1); err == nil || lost.Load() != 0 {
		t.Fatalf("ranks %02b are lost, and the error is %v", lost.Load(), err)
	}
	a.write(0, add(1, 0), nil)
	await(t, func() bool { return gpus[1].word(0) == 1 }, gpus[1])
}

func TestARecordOutsideTheHeapIsRefused(t *testing.T) {
	gpus := newGPUs(t, 2, 2, Staged, wiretest.NewNetwork(4).Open)
	a, b := gpus[0], gpus[1]
	start(gpus)
	a.write(0, device.Record{Kind: device.RecordPut, Peer: 1, Offset: heapBytes - 4, Bytes: 8}, []byte("12345678"))
	a.write(0, add(1, 0), nil)
	await(t, func() bool { return atomic.LoadUint32(&b.porch.Stopped) != 0 }, b)
	b.serve()
	if err := *b.failure.Load(); !errors.Is(err, fault.ErrInvalid) || b.word(0) != 0 || b.word(heapBytes-8) != 0 {
		t.Errorf("got %v, and the heap has %d and %d", err, b.word(0), b.word(heapBytes-8))
	}
}

func FuzzCheck(f *testing.F) {
	g := newGPUs(f, 1, 2, Staged, nil)[0]
	f.Add(int32(device.RecordPut), int64(heapBytes-8), int64(8), int32(0), uint64(128))
	f.Add(int32(device.RecordFetch), int64(16), int64(8), int32(device.UpdateXor), uint64(128))
	f.Add(int32(device.RecordUpdate), int64(heapBytes), int64(0), int32(device.UpdateSet), uint64(64))
	f.Fuzz(func(t *testing.T, kind int32, offset, size int64, update int32, within uint64) {
		r := device.Record{Kind: device.RecordKind(kind), Offset: offset, Bytes: size, Source: int64(shared), Update: device.Update{Kind: device.UpdateKind(update)}}
		window := g.pinned(g.windowAt(0, 0))
		d, ok := g.inbox.check(&r, window, within)
		if d.Update.Kind != 0 {
			d.Bytes = 8
		}
		in := func(at, base unsafe.Pointer, size uint64) bool {
			return d.Bytes >= 0 && uint64(d.Bytes) <= size && uint64(uintptr(at)-uintptr(base)) <= size-uint64(d.Bytes)
		}
		for _, at := range []unsafe.Pointer{d.Dst, d.Src} {
			if ok && at != nil && d.Bytes != 0 && !in(at, g.Heap.Own(0), heapBytes) && !in(at, window, min(within-64, uint64(g.piece))) {
				t.Errorf("%+v gives %+v", r, d)
			}
		}
	})
}

// freeWire takes requests and moves nothing.
type freeWire struct {
	wire.Endpoint
	posted uint64
}

func (*freeWire) Info() wire.Info { return wire.Info{InOrder: true} }

func (w *freeWire) Dial(ctx context.Context, n int, exchange func([]byte) ([]byte, error)) (wire.Link, error) {
	link, err := w.Endpoint.Dial(ctx, n, exchange)
	return oneChannel{link, &freeWire{}}, err
}

func (w *freeWire) Post(batch []wire.Request) (int, error) {
	w.posted += uint64(len(batch))
	return len(batch), nil
}

func (w *freeWire) Poll() (uint64, error)            { return w.posted, nil }
func (*freeWire) Wait(context.Context, uint64) error { return nil }

// BenchmarkRequests times the proxy's core on a wire that costs nothing. No put can be joined to the last,
// and each run of records to one of 8 peers ends with a signal.
func BenchmarkRequests(b *testing.B) {
	const peers, batch = 8, 16 << 10
	for _, reach := range []Reach{Direct, Staged} {
		for _, run := range []int{1, 8} {
			b.Run(fmt.Sprintf("%s/%d to a peer", []string{"staged", "direct"}[reach], run), func(b *testing.B) {
				network := wiretest.NewNetwork(5)
				g := newGPUs(b, peers+1, peers+1, reach, func(c wire.Config) (wire.Endpoint, error) {
					e, err := network.Open(c)
					return &freeWire{Endpoint: e}, err
				})[0]
				data := binary.LittleEndian.AppendUint64(nil, 1)
				for peer := range peers + 1 {
					g.countsOf(peer * channels).credited = 1 << 60
				}
				for b.Loop() {
					b.StopTimer()
					for i := range batch {
						r, data := add(int32(1+i/run%peers), 0), data
						switch r.Offset = int64(i * 512); {
						case run > 1 && i%run == run-1:
							data = nil
						case reach == Direct:
							r.Kind, r.Bytes, r.Source, data = device.RecordLend, 256, r.Offset, nil
						default:
							r.Kind, r.Bytes = device.RecordPut, 8
						}
						g.write(0, r, data)
					}
					b.StartTimer()
					for g.porch.Freed[0] != g.reserved[0] {
						if _, err := g.turn(); err != nil {
							b.Fatal(err)
						}
					}
				}
				b.ReportMetric(float64(b.N*batch)/b.Elapsed().Seconds()/1e6, "M/s")
			})
		}
	}
}
