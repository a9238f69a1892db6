package proxy

import (
	"math"
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/gammazero/deque"

	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/network"
)

// A sweep takes at most so many records, or bytes of a ring. It is long enough to share out the cost of its
// signals, and short enough for a peer to serve one while the next is on the wire.
const sweepRecords, sweepBytes = 256, 256 << 10

// A ring allocates nothing while fewer parcels and questions than this are under way.
const usualBacklog = 1024

// A ring sends the records of one channel.
type ring struct {
	*Proxy
	channel int
	links   []*link // by rank, made on first use
	read    uint64  // the position of the next record

	touched []*link // in this sweep

	// These are in the ring's order.
	parcels   deque.Deque[parcel] // with which the wire is not done
	questions []question          // that their kernels have not released

	held time.Time // since when it has had work and not moved, if that is watched
}

// A link sends to one rank.
type link struct {
	network.Target
	*counts
	reach  Reach
	number int // this rank's, at the peer

	next, told uint64 // positions in the peer's window: of the next record, and what the peer has been told
	puts       []put  // in this sweep
	lastDirect int    // the offset of this sweep's last direct write, or -1
	loose      bool   // no record in the window follows the last direct write

	// If the ring is watched: the peer's credit, and since when it has had that and more to serve.
	idleAt    uint64
	idleSince time.Time
}

// idle returns for how long the peer has served none of what it was told of.
func (l *link) idle() time.Duration {
	if credited := atomic.LoadUint64(&l.credited); credited != l.idleAt || credited >= l.told {
		l.idleAt, l.idleSince = credited, time.Now()
	}
	return time.Since(l.idleSince)
}

// A parcel is what a sweep sent on one link.
type parcel struct {
	begin   uint64 // of the sweep, in the ring
	receipt network.Receipt
	rank    int
}

// A question is a record whose kernel waits.
type question struct {
	*link           // or nil, for a landing on one that was never used
	position uint64 // in the ring
	end      uint64 // the credit that it needs
	receipt  network.Receipt
	// A direct get, or a landing after direct writes, has yet to be posted.
	unposted, answered bool
}

type put struct {
	offset, size int
	src          unsafe.Pointer
}

func (r *ring) record(position uint64) *device.Record {
	return (*device.Record)(unsafe.Pointer(&r.porch.Rings[r.channel][position%device.RingBytes]))
}

// next returns the record that is to be sent, if a kernel has written it.
func (r *ring) next() *device.Record {
	if record := r.record(r.read); atomic.LoadUint64(&record.Tag) == r.key+r.read+device.TagWritten {
		return record
	}
	return nil
}

func (r *ring) turn() (moved bool, err error) {
	begin := r.read
	for n := 0; n < sweepRecords && r.read-begin < sweepBytes; n++ {
		if record := r.next(); record == nil || !r.take(record) {
			break
		}
	}
	if err := r.endSweep(begin); err != nil {
		return false, err
	}
	if r.parcels.Len() == 0 && len(r.questions) == 0 {
		return false, nil
	}
	moved, err = r.follow()
	return moved || r.read != begin, err
}

// watch loses the rank that holds up the ring for too long.
func (r *ring) watch(moved bool) {
	rank := -1
	if r.parcels.Len() > 0 {
		rank = r.parcels.Front().rank
	} else if record := r.next(); record != nil {
		rank = int(record.Peer)
	}
	switch {
	case moved || rank < 0:
		r.held = time.Time{}
	case r.held.IsZero():
		r.held = time.Now()
	case r.net.IsStuck(rank, time.Since(r.held), max(time.Since(r.held), r.link(rank).idle())):
		r.held = time.Time{}
		r.net.Lose(rank)
	}
}

func (r *ring) link(rank int) *link {
	if r.links[rank] == nil {
		r.links[rank] = &link{
			Target: network.Target{Rank: rank, Channel: r.channel}, counts: r.countsOf(rank*channels + r.channel),
			reach: r.Reaches[rank], number: r.Rank*channels + r.channel, lastDirect: -1, idleSince: time.Now(), puts: make([]put, 0, sweepRecords),
		}
	}
	return r.links[rank]
}

// credit returns how far the peer has served its window. What is sent to one that has left is dropped.
func (r *ring) credit(l *link) uint64 {
	if r.left[l.Rank].Load() {
		return math.MaxInt64
	}
	return atomic.LoadUint64(&l.credited)
}

// take adds a record to the sweep, unless its window has no room.
func (r *ring) take(record *device.Record) (taken bool) {
	kind, size, bytes := record.Kind, length(record), int(record.Bytes)
	q := question{link: r.links[record.Peer], position: r.read}
	if kind != device.RecordLand {
		q.link = r.link(int(record.Peer))
	}
	switch l := q.link; {
	case l == nil:
	case kind == device.RecordLand:
		q.end, q.unposted = l.next, l.loose
	case l.reach != Staged && kind == device.RecordGet:
		q.unposted = true
	case l.reach != Staged && kind <= device.RecordLend:
		src := payload(record)
		if kind == device.RecordLend {
			src = r.Heap.Own(int(record.Source))
		}
		r.put(l, int(record.Offset), src, bytes)
		l.lastDirect, l.loose = int(record.Offset)+bytes-1, true
	case l.next+uint64(size) > r.credit(l)+uint64(r.window):
		return false
	default:
		copied := size
		if kind != device.RecordPut {
			copied, record.Source = device.RecordBytes, int64(uintptr(payload(record))-uintptr(r.Pinned))
		}
		r.put(l, r.there(r.windowAt(l.number, l.next)), unsafe.Pointer(record), copied)
		l.next, l.loose = l.next+uint64(size), false
		q.end = l.next
	}
	if kind == device.RecordGet || kind >= device.RecordFetch {
		r.questions = append(r.questions, q)
	}
	if kind <= device.RecordGet {
		r.sent[q.Rank*channels+r.channel].Add(int64(bytes))
	}
	r.read += uint64(size)
	return true
}

// put keeps a put for the end of the sweep, joined to the last if it follows that at both ends.
func (r *ring) put(l *link, offset int, src unsafe.Pointer, size int) {
	if len(l.puts) == 0 {
		r.touched = append(r.touched, l)
	} else if last := &l.puts[len(l.puts)-1]; offset == last.offset+last.size && uintptr(src) == uintptr(last.src)+uintptr(last.size) {
		last.size += size
		return
	}
	l.puts = append(l.puts, put{offset, size, src})
}

// endSweep sends each peer one batch: its puts, and how much they add to its window.
func (r *ring) endSweep(begin uint64) (err error) {
	for _, l := range r.touched {
		if r.net.Lose != nil {
			l.idle() // which starts its clock
		}
		for i := 0; i < len(l.puts) && err == nil; i++ {
			err = r.port.Put(r.ctx, l.Target, l.puts[i].offset, l.puts[i].src, l.puts[i].size)
		}
		p := parcel{begin: begin, rank: l.Rank}
		if err == nil && l.reach == DirectWithFlush && l.lastDirect >= 0 {
			err = r.port.ReadBack(r.ctx, l.Target, l.lastDirect)
		}
		if err == nil && l.next > l.told {
			// An addition, since the peer's wire may store a signal without a word to its proxy.
			err = r.port.Update(r.ctx, l.Target, r.there(r.counters+l.number*countsBytes), device.Update{Kind: device.UpdateAdd, Value: l.next - l.told})
			l.told = l.next
		}
		if err == nil {
			p.receipt, err = r.port.Receipt(r.ctx, l.Target, false)
		}
		l.puts, l.lastDirect = l.puts[:0], -1
		r.parcels.PushBack(p)
	}
	r.touched = r.touched[:0]
	return err
}

// follow tells the kernels how far their records have come.
func (r *ring) follow() (moved bool, err error) {
	for r.parcels.Len() > 0 {
		if done, err := r.port.Done(r.ctx, r.parcels.Front().receipt); err != nil {
			return false, err
		} else if !done {
			break
		}
		r.parcels.PopFront()
	}
	for i := range r.questions {
		if q := &r.questions[i]; !q.answered {
			if q.answered, err = r.answer(q); err != nil {
				return false, err
			}
			if q.answered {
				atomic.StoreUint64(&r.record(q.position).Tag, r.key+q.position+device.TagAnswered)
				moved = true
			}
		}
	}
	r.questions = slices.DeleteFunc(r.questions, func(q question) bool {
		return q.answered && atomic.LoadUint64(&r.record(q.position).Tag) == r.key+q.position+device.TagReleased
	})

	freed := r.read
	if r.parcels.Len() > 0 {
		freed = r.parcels.Front().begin
	}
	if len(r.questions) > 0 {
		freed = min(freed, r.questions[0].position)
	}
	return raise(&r.porch.Freed[r.channel], freed) || moved, nil
}

// raise writes a word that kernels poll only if it changes.
func raise(word *uint64, value uint64) bool {
	if *word == value {
		return false
	}
	atomic.StoreUint64(word, value)
	return true
}

// answer reports whether a question's answer is there. A peer puts it in the record before it gives credit.
func (r *ring) answer(q *question) (there bool, err error) {
	if q.link == nil {
		return true, nil
	}
	record := r.record(q.position)
	lands := record.Kind == device.RecordLand
	if q.unposted {
		if q.unposted = false; !lands {
			err = r.port.Get(r.ctx, q.Target, int(record.Offset), payload(record), int(record.Bytes))
		}
		if err == nil {
			q.receipt, err = r.port.Receipt(r.ctx, q.Target, lands)
		}
	}
	switch {
	case err != nil || r.credit(q.link) < q.end:
		return false, err
	case !lands && atomic.LoadUint64(&q.credited) < q.end:
		return false, network.Unanswered(r.Rank, q.Rank)
	}
	return r.port.Done(r.ctx, q.receipt)
}
