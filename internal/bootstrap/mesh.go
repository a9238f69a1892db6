package bootstrap

import (
	"cmp"
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/plait-comm/plait/internal/fault"
)

// How long Announce and Close wait for a peer that has stopped reading.
const (
	announceGrace = 100 * time.Millisecond
	goodbyeGrace  = time.Second
)

// Handler hears from peers. Its methods run on the mesh's goroutines, possibly
// before Connect returns, and must not call Close, which waits for them.
type Handler interface {
	// Serve answers an Ask, which ignores the reply, or a Call. fd is -1, or a
	// descriptor that the mesh closes after Serve returns. One peer's Asks are
	// served in order, and all else concurrently.
	Serve(from int, request []byte, fd int) (reply []byte, err error)

	// Left reports that a peer closed its mesh in good order. It follows the last
	// Serve of an Ask of that peer. It may not come for a rank of another host
	// that this one has neither called nor asked.
	Left(rank int)

	// Failed reports that a peer announced a failure, or that its connection
	// broke without a goodbye. It does not wait for Serve, and may be called
	// many times, concurrently.
	Failed(err *fault.Error)
}

// Mesh is one rank's connections to the others. Its methods may be called
// concurrently, but the members of a group must make its collective calls in one
// order.
type Mesh struct {
	Group   // of all ranks
	job     Job
	host    hostID
	nonce   uint64 // see contact.Mesh
	timeout time.Duration
	handler Handler
	tasks   sync.WaitGroup // every goroutine of the mesh
	closing sync.Once
	open    context.Context // ends when the mesh closes
	shut    context.CancelFunc

	// Fixed once connected.
	roster        []contact // by rank, in a job that has a root
	introduction  []byte    // the roster as it travels
	hosts         []int
	address       netip.Addr
	listener      *net.TCPListener // for other hosts, if there are any
	stopListening func()

	mu         sync.Mutex
	changed    sync.Cond // signalled when anything that mu guards changes
	peers      []*peer   // those connected or dialed so far
	byRank     map[int]*peer
	departures int // how many of them have left or died
	watched    int // a rank, or this one for none
	gathered   map[round]*gathering
	lastAsk    uint64
	asks       map[uint64]answers // the Asks in progress
	failure    *fault.Error       // the first failure that any rank announced
	notice     frame              // and as it travels
	told       bool               // this rank has announced or passed on one
	joined     bool
	closed     bool
	voter
	signposts []*signpost // the oldest first
}

func newMesh(job Job, timeout time.Duration, h Handler) *Mesh {
	m := &Mesh{
		job: job, nonce: rand.Uint64(), timeout: timeout, handler: h, hosts: make([]int, job.Ranks), watched: job.Rank,
		address: cmp.Or(job.Address, netip.AddrFrom4([4]byte{127, 0, 0, 1})),
		byRank:  map[int]*peer{}, gathered: map[round]*gathering{}, asks: map[uint64]answers{},
	}
	m.open, m.shut = context.WithCancel(context.Background())
	members := make([]int, job.Ranks)
	for rank := range members {
		members[rank] = rank
	}
	m.changed.L, m.Group = &m.mu, *m.NewGroup(0, members)
	return m
}

func (m *Mesh) contact() contact {
	return contact{Rank: uint16(m.job.Rank), Host: m.host, Mesh: m.nonce}
}

// Announce tells every other rank's Handler of err, as far as that can be done
// without waiting long. AllGather, Agree and Ask then fail on all ranks with
// the first error announced. A rank sends only the first that it knows of, and
// once, so a Handler that passes errors on causes no endless echo.
func (m *Mesh) Announce(err *fault.Error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.announce(err)
	m.await(context.Background(), announceGrace, m.flushed)
}

// Tell gives err to the Handler of each rank that this one is connected to, whatever was announced before.
func (m *Mesh) Tell(err *fault.Error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.closed {
		m.broadcast(m.peers, m.noticeOf(err))
	}
}

// Failure returns the first error that any rank announced, or nil. The Handler may have yet to hear of it.
func (m *Mesh) Failure() *fault.Error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.failure
}

// announce is Announce without the wait. The caller holds mu.
func (m *Mesh) announce(err *fault.Error) {
	if err != nil && !m.closed {
		m.fail(err, m.noticeOf(err), true)
	}
}

func (m *Mesh) noticeOf(err *fault.Error) frame {
	return frame{kind: kindFailure, seq: uint64(m.job.Rank), body: encodeOutcome(err)}
}

// raise announces a failure of the mesh itself, to this rank's Handler too. The caller holds mu.
func (m *Mesh) raise(err *fault.Error) {
	m.announce(err)
	first := m.failure
	m.tasks.Go(func() { m.notify(func(h Handler) { h.Failed(first) }) })
}

// fail ends pending and later calls, and may tell the peers. The caller holds mu.
func (m *Mesh) fail(err *fault.Error, notice frame, tell bool) {
	if m.failure == nil {
		m.failure, m.notice = err, notice
		m.changed.Broadcast()
	}
	if tell && !m.told && !m.closed {
		m.told = true
		m.broadcast(m.peers, m.notice)
	}
}

// Close says goodbye to the peers without needing them, and ends pending calls
// with [fault.ErrClosed]. When it returns, no Handler call is running and no
// goroutine or descriptor remains. It may be called again.
func (m *Mesh) Close() error {
	m.closing.Do(func() {
		m.mu.Lock()
		if m.failure != nil && m.job.Root != "" && m.decision == nil {
			// The next rank of the ring may have yet to be dialed and told.
			m.await(context.Background(), goodbyeGrace, m.flushed)
		}
		if m.notice.body != nil && !m.told {
			// A peer that has yet to hear of the failure would blame this rank for leaving.
			m.broadcast(m.peers, m.notice)
		}
		m.closed = true
		m.shut()
		m.changed.Broadcast()
		connected := slices.DeleteFunc(slices.Clone(m.peers), func(p *peer) bool { return p.conn == nil })
		if m.decision != nil {
			m.broadcast(connected, m.verdict().frame(nil)) // or they might take this rank for gone
		}
		m.broadcast(connected, frame{kind: kindGoodbye, seq: uint64(m.watched)})
		// TCP drops what it has yet to send if data comes for a closed socket, so a
		// peer on another host closes first. One that a shrink has left out has had its time.
		unheard := slices.DeleteFunc(slices.Clone(connected), func(p *peer) bool { return m.decision != nil && !m.decision.has(p.rank) })
		m.await(context.Background(), goodbyeGrace, func() bool {
			for len(unheard) > 0 && unheard[0].writes.idle() && (unheard[0].contact.Host == m.host || unheard[0].state != present) {
				unheard = unheard[1:]
			}
			return len(unheard) == 0
		})
		shelved := m.shelved
		m.shelved = nil
		m.mu.Unlock()
		for _, p := range connected {
			_ = p.conn.Close()
		}
		shelved.discard()
		m.tasks.Wait()
		for _, post := range m.signposts {
			post.release()
		}
	})
	return nil
}

// ended returns the error that calls now fail with, if any. The caller holds mu.
func (m *Mesh) ended(op string) error {
	switch {
	case m.closed:
		return m.closedError(op)
	case m.failure != nil:
		return m.failure
	}
	return nil
}

func (m *Mesh) closedError(op string) error {
	return fault.New(op, fault.ErrClosed, "rank %d has left the job", m.job.Rank)
}

// begin returns the reason, if any, not to send body. The caller holds mu.
func (m *Mesh) begin(ctx context.Context, op string, body []byte) error {
	if err := m.ended(op); err != nil {
		return err
	}
	if ctx.Err() != nil {
		return fault.New(op, ctx.Err(), "the context ended before the call")
	}
	return checkSize(op, body)
}

// await reports whether done came true before ctx ended or timeout passed. The
// caller holds mu, and so does done.
func (m *Mesh) await(ctx context.Context, timeout time.Duration, done func() bool) bool {
	if done() {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { m.update(func() {}) })
	defer stop()
	for !done() {
		if ctx.Err() != nil {
			return false
		}
		m.changed.Wait()
	}
	return true
}

// update makes a change under mu and wakes those who await one.
func (m *Mesh) update(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
	m.changed.Broadcast()
}

// overdue explains why a wait for the late ranks was given up.
func (m *Mesh) overdue(ctx context.Context, op string, late []int) *fault.Error {
	if ctx.Err() != nil {
		return fault.New(op, ctx.Err(), "was waiting for %s", fault.NameRanks(late)).Blame(late...)
	}
	return fault.New(op, fault.ErrTimeout, "waited %v for %s", m.timeout, fault.NameRanks(late)).
		Blame(late...).Advise("see what holds them up, or raise PLAIT_TIMEOUT")
}
