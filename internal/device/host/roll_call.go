package host

import (
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/plait-comm/plait/internal/device"
)

// A roll call watches many words, some of which NICs write, so nothing wakes it. Its naps add a sixteenth to a wait at most.
const shortRollNap, longRollNap = 20 * time.Microsecond, 2 * time.Millisecond

// callRoll waits for the peers that are not masked, and masks those that will not send.
func (c *courier) callRoll() bool {
	t, roll := c.team, c.Mask.Roll
	notes := slice[uint64](unsafe.Add(t.Own, c.Mask.Notes), t.Ranks)
	posts := slice[device.Counter](unsafe.Add(t.Own, c.Mask.Posts), t.Ranks)
	var firstNotes [device.MaxRanks]uint64
	for peer := range t.Ranks {
		if firstNotes[peer] = atomic.LoadUint64(&notes[peer]); atomic.LoadUint32(&roll.Asked[peer]) != 0 && !c.skips(peer) {
			c.mask(peer)
		}
	}
	wait, reminded := waiter{since: time.Now()}, time.Duration(0)
	for peer := int32(0); peer < t.Ranks && c.err == nil; {
		// The letter is looked for last, since a peer may send and then leave. One that is waiting itself gets longer.
		waited, note, patience := time.Since(wait.since), atomic.LoadUint64(&notes[peer]), time.Duration(t.Timeout)
		lost := note == device.Poison || atomic.LoadUint32(&roll.Asked[peer])|atomic.LoadUint32(&t.Status.Gone[peer]) != 0 ||
			waited>>oneIf(note != firstNotes[peer]) > patience
		switch seen := atomic.LoadUint64(&posts[peer].Value); {
		case peer == t.Rank || c.skips(peer) || seen >= c.number:
			peer++
		case c.ctx.Err() != nil || atomic.LoadUint32(&t.Status.Abort) != 0:
			c.first.report(device.FailAborted, peer, device.Call{})
			return false
		case lost:
			c.mask(peer)
		case waited-reminded > patience/4:
			reminded = waited
			c.remind()
		case c.Wires != nil && c.Wires.Progress(), wait.yield(c.first):
		default:
			wait.note(c.first, device.Condition{Comparison: device.Above | device.Equal, Value: c.number}, seen, peer)
			nap := unix.NsecToTimespec(int64(min(max(waited/16, shortRollNap), longRollNap)))
			_ = unix.Nanosleep(&nap, nil) // however it ends, the loop looks again
		}
	}
	wait.end(c.first)
	return c.err == nil
}

func (c *courier) tell(rank int32, note uint64) { c.set(rank, c.Mask.Notes+8*int64(c.team.Rank), note) }

// remind tells the peers that this rank is held up by another.
func (c *courier) remind() {
	for peer := range c.team.Ranks {
		if peer != c.team.Rank && !c.skips(peer) {
			c.tell(peer, uint64(time.Now().UnixNano()))
		}
	}
}

func (c *courier) mask(rank int32) {
	slice[uint32](unsafe.Pointer(c.Mask.Masked), c.team.Ranks)[rank] = 1
	atomic.StoreUint32(&c.Mask.Roll.Masked[rank], 1)
	c.tell(rank, device.Poison)
}

// openLetters copies the letters to where no peer writes. A masked rank's has this rank's call, and no tokens.
func (c *courier) openLetters() {
	standIn, partial := c.own().Messages[c.number%2], false
	standIn.Offer.Tokens = 0
	for rank := range c.team.Ranks {
		if letter := c.letter(rank, c.Mirrors.Incoming); c.skips(rank) {
			partial = true
			clear(letter[copy(letter, bytesOf(&standIn)):])
		} else {
			copy(letter, c.letter(rank, c.Mask.Mailbox))
		}
	}
	if partial {
		atomic.AddUint64(&c.Mask.Roll.Partials, 1)
	}
}

func copyMask(k *device.CopyMask) {
	for rank, masked := range unsafe.Slice(k.Masked, k.Ranks) {
		unsafe.Slice(k.Out, k.Ranks)[rank] = int32(masked | atomic.LoadUint32(&k.Roll.Asked[rank]))
	}
}
