package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A connection that has ended does not prove that a rank is gone: the network may have been cut,
// or the rank may have gone on in a smaller job. Only a refusal at its address does.

// A signpost keeps the addresses of a rank that has shrunk, and tells who calls there of the
// decision. It stands until the old mesh and the next are closed and, if it is needed, all later ones.
type signpost struct {
	holders atomic.Int32
	remove  context.CancelFunc
	tasks   sync.WaitGroup
	needed  bool // some rank may be alive that would otherwise make another job
}

// signpostAddress returns the abstract socket name of a rank's signpost.
func (id ID) signpostAddress(c contact) string {
	return fmt.Sprintf("@plait-%x", id.sign("signpost", fmt.Append(nil, c.Rank, c.Mesh))[:16])
}

// leaveSignpost puts up this rank's signpost, and shares it and the earlier ones with
// the next mesh. The caller holds mu.
func (m *Mesh) leaveSignpost(next *Mesh) error {
	local, err := net.Listen("unix", m.job.ID.signpostAddress(m.contact()))
	if err != nil {
		return err
	}
	listeners := []net.Listener{local}
	if m.listener != nil {
		remote, err := duplicate(m.listener)
		if err != nil {
			return errors.Join(err, local.Close())
		}
		m.stopListening()
		listeners = append(listeners, remote)
	}

	ctx, remove := context.WithCancel(context.Background())
	post := &signpost{remove: remove, needed: !m.unanimous}
	greeting := handshake{job: m.job, own: m.contact(), user: os.Geteuid(), admit: func(contact) bool { return true }}
	verdict := m.verdict().frame(nil).encode()
	for _, listener := range listeners {
		post.tasks.Go(func() {
			// While it fails, those who call hear nothing, and take this rank for silent.
			retry(ctx, lastRemoteRetry, func() bool {
				return usualLobby.acceptAll(ctx, &post.tasks, listener, func(ctx context.Context, conn net.Conn) {
					defer conn.Close()
					if _, err := greeting.run(ctx, conn); err == nil {
						_, _ = conn.Write(verdict) // an empty socket takes this at once
					}
				}) == nil
			})
			_ = listener.Close()
		})
	}

	post.holders.Add(1)
	m.signposts = append(m.signposts, post)
	next.mu.Lock()
	defer next.mu.Unlock()
	for _, held := range m.signposts {
		if held == post || held.needed {
			held.holders.Add(1)
			next.signposts = append(next.signposts, held)
		}
	}
	return nil
}

func (p *signpost) release() {
	if p.holders.Add(-1) == 0 {
		p.remove()
		p.tasks.Wait()
	}
}

// gone reports whether another rank is known to be gone, and sets about finding out. The caller holds mu.
func (s *shrink) gone(rank int) bool {
	gone, asked := s.fates[rank]
	if p := s.link(rank); !asked && p.state != present {
		s.fates[rank] = false
		sought := p.contact
		if sought.Host != s.host {
			sought = s.roster[rank] // which has its port
		}
		s.helpers.Go(func() { retry(s.ctx, lastRemoteRetry, func() bool { return s.askAfter(sought) }) })
	}
	return gone
}

// askAfter reports whether it has learnt that a rank is gone, or what was decided.
func (s *shrink) askAfter(c contact) bool {
	var conn net.Conn
	var err error
	if c.Host == s.host {
		conn, err = net.Dial("unix", s.job.ID.signpostAddress(c))
	} else {
		conn, err = dialTCP(s.ctx, c.address())
	}
	var answer frame
	if err == nil {
		defer conn.Close()
		defer context.AfterFunc(s.ctx, func() { _ = conn.Close() })()
		if _, err = (handshake{job: s.job, own: s.contact(), user: os.Geteuid(), sought: &c}).run(s.ctx, conn); err == nil {
			answer, err = readFrame(conn)
		}
	}
	switch {
	case errors.Is(err, unix.ECONNREFUSED), errors.Is(err, errStranger):
		s.update(func() { s.fates[int(c.Rank)] = true })
	case err == nil && answer.kind == kindVote:
		s.update(func() { s.takeVote(int(c.Rank), answer) })
	default:
		return false
	}
	return true
}
