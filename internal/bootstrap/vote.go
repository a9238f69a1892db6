package bootstrap

import (
	"encoding/binary"
	"errors"
	"slices"
	"time"

	"github.com/plait-comm/plait/internal/fault"
)

// A ballot is one leader's try at settling who goes on. The zero ballot is before all.
type ballot struct {
	Round  uint32
	Leader uint16
}

func (b ballot) after(other ballot) bool {
	return b.Round > other.Round || b.Round == other.Round && b.Leader < other.Leader
}

// A door is where a rank would listen as the root of a new job.
type door struct {
	IP   [16]byte
	Port uint16
}

// A plan describes a new job. The zero plan is none.
type plan struct {
	Made    ballot
	Members [MaxJobRanks / 8]byte // a bit for each rank
	Root    door
}

func (p *plan) add(rank int)      { p.Members[rank/8] |= 1 << (rank % 8) }
func (p *plan) has(rank int) bool { return p.Members[rank/8]&(1<<(rank%8)) != 0 }

func (p *plan) ranks() (ranks []int) {
	for rank := range MaxJobRanks {
		if p.has(rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// A motion is the kind of a vote.
type motion uint8

const (
	// From a leader.
	invite  motion = iota // anyone may pass this on
	prepare               // set up the plan's job
	propose               // every member of the plan has set it up
	adjourn               // it leads no more, and may have an error for all who came

	// To a leader.
	come
	leave // the sender's Shrink or its setting up has failed
	ready
	accept

	// Outside any ballot.
	ping
	pong // the sender is shrinking
	decide
)

// A vote is a message of a shrink. An error may follow it.
type vote struct {
	Motion motion
	Ballot ballot
	Plan   plan
	Salt   [32]byte // of prepare, for members only: with the old secret, it makes the new one

	Unanimous bool // of decide: every rank that may be alive has accepted the plan, and so can make no other

	// Of come, whose plan is what the sender last accepted.
	Accepted ballot
	Door     door
	Patience time.Duration
}

func (v vote) frame(why *fault.Error) frame {
	body, _ := binary.Append(nil, binary.LittleEndian, v) // cannot fail for a type of fixed size
	return frame{kind: kindVote, body: append(body, encodeOutcome(why)...)}
}

// decodeVote returns a vote that names only ranks of a job of that size.
func decodeVote(body []byte, ranks int) (v vote, why *fault.Error, err error) {
	size, err := binary.Decode(body, binary.LittleEndian, &v)
	if err != nil {
		return vote{}, nil, err
	}
	var members []int
	if v.Plan != (plan{}) {
		members = v.Plan.ranks()
	}
	needsPlan := v.Plan.Made.Round > 0 || slices.Contains([]motion{prepare, propose, decide}, v.Motion)
	if v.Motion > decide || int(v.Ballot.Leader) >= ranks || needsPlan && members == nil || members != nil && slices.Max(members) >= ranks {
		return vote{}, nil, errors.New("it is out of range")
	}
	return v, decodeOutcome(opShrink, body[size:]), nil
}

// A voter is a rank's part in settling who goes on. It answers whether or not the rank is
// shrinking, and its promises outlast a Shrink that fails. It is guarded by the mesh's mu.
type voter struct {
	promised  ballot // it takes part in no earlier one
	vacant    bool   // whose leader has given up, or has been given up
	accepted  ballot
	value     plan // none, if the leader of accepted found that nothing can have been decided
	decision  *plan
	unanimous bool     // see vote.Unanimous
	shrink    *shrink  // in progress
	shelved   *attempt // of the accepted plan, from a Shrink that found no quorum
	moved     bool     // a Shrink has succeeded
}

// tell sends a vote to a rank, which may be this one. The caller holds mu.
func (m *Mesh) tell(rank int, v vote, why *fault.Error) {
	switch {
	case m.closed:
	case rank == m.job.Rank:
		m.hear(rank, v, why)
	default:
		m.send(m.link(rank), v.frame(why).encode())
	}
}

// tellAll is tell for every rank. The caller holds mu.
func (m *Mesh) tellAll(v vote) {
	if !m.closed {
		m.broadcast(m.links(m.members), v.frame(nil))
		m.hear(m.job.Rank, v, nil)
	}
}

// takeVote acts on a peer's frame. The caller holds mu.
func (m *Mesh) takeVote(from int, f frame) {
	v, why, err := decodeVote(f.body, m.job.Ranks)
	if err != nil {
		m.raise(fault.New(opShrink, fault.ErrSystem, "rank %d sent a malformed vote: %w", from, err).Blame(from))
		return
	}
	m.hear(from, v, why)
}

// hear acts on a vote. The caller holds mu.
func (m *Mesh) hear(from int, v vote, why *fault.Error) {
	defer m.changed.Broadcast()
	s := m.shrink
	switch {
	case m.decision != nil:
		if v.Motion != decide {
			m.tell(from, m.verdict(), nil)
		}
	case v.Motion == decide:
		m.learn(from, v)
	case v.Motion == ping && s != nil:
		m.tell(from, vote{Motion: pong}, nil)
	case v.Motion == pong && s != nil:
		delete(s.pinged, from)
	case v.Motion >= ping:
	case m.promised.after(v.Ballot):
		if v.Motion != adjourn && v.Motion != leave {
			m.tell(from, vote{Motion: invite, Ballot: m.promised}, nil)
		}
	case v.Motion < come:
		m.obey(v, why)
	case s != nil && s.leads(v.Ballot):
		s.count(from, v, why)
	case v.Motion == come:
		m.tell(from, vote{Motion: adjourn, Ballot: v.Ballot}, nil)
	}
}

// obey acts on the vote of a leader that no other has overtaken. The caller holds mu.
func (m *Mesh) obey(v vote, why *fault.Error) {
	if v.Ballot != m.promised {
		m.promised, m.vacant = v.Ballot, false
	}
	switch v.Motion {
	case prepare:
		m.accepted, m.value = v.Ballot, plan{}
	case propose:
		m.accepted, m.value = v.Ballot, v.Plan
		m.tell(int(v.Ballot.Leader), vote{Motion: accept, Ballot: v.Ballot}, nil)
	case adjourn:
		m.vacant = true
	}
	if s := m.shrink; s != nil && s.attended == v.Ballot {
		s.proceed(v, why)
	}
}

// learn records the decision, and passes it on to those who wait for this rank. The caller holds mu.
func (m *Mesh) learn(from int, decision vote) {
	m.decision, m.unanimous = &decision.Plan, decision.Unanimous
	switch leader := int(m.promised.Leader); {
	case m.promised.Round == 0:
	case leader == m.job.Rank:
		m.tellAll(m.verdict())
	case leader != from:
		m.tell(leader, m.verdict(), nil)
	}
}

// verdict returns the decision as it travels. The caller holds mu.
func (m *Mesh) verdict() vote {
	return vote{Motion: decide, Plan: *m.decision, Unanimous: m.unanimous}
}
