package bootstrap

import (
	"crypto/rand"
	"slices"
	"time"

	"github.com/plait-comm/plait/internal/fault"
)

// A tally is what a leader has heard in its ballot.
type tally struct {
	leading ballot
	votes   map[int]vote // the last of each rank that came, and has not left since
	closes  time.Time    // when the roll call ends
	swept   int          // the mesh's departures at the last sweep
	draft   plan         // that is being set up
	upset   bool         // one of its members has left
	cause   *fault.Error // why, if it said
}

func (s *shrink) leads(b ballot) bool {
	return b.Round > 0 && b == s.leading && b == s.promised && !s.vacant
}

// count takes in a rank's vote.
func (s *shrink) count(from int, v vote, why *fault.Error) {
	if v.Motion == leave {
		if why != nil {
			why = failedOn(from, why)
		}
		s.strike(from, why)
		return
	}
	if limit := time.Now().Add(v.Patience); v.Motion == come && (s.closes.IsZero() || limit.Before(s.closes)) {
		s.closes = limit
	}
	if !s.came(from) && v.Motion != come {
		return
	}
	if v.Motion == come && v.Accepted == s.leading && v.Plan != (plan{}) {
		v.Motion = accept // it did so in an earlier Shrink, and gets no second proposal
	}
	s.votes[from] = v
}

// strike takes a rank off the roll.
func (s *shrink) strike(rank int, why *fault.Error) {
	delete(s.votes, rank)
	if s.draft.has(rank) && !s.upset {
		s.upset, s.cause = true, why
	}
}

// sweep asks after the ranks whose connections have ended.
func (s *shrink) sweep() {
	if s.swept == s.departures {
		return
	}
	s.swept = s.departures
	for _, p := range s.peers {
		if p.state != present {
			s.strike(p.rank, nil)
			s.gone(p.rank)
		}
	}
}

// lead holds ballots until the shrink is over or another rank leads.
func (s *shrink) lead() {
	var failed plan
	for {
		b := ballot{s.promised.Round + 1, uint16(s.job.Rank)}
		s.tally = tally{leading: b, votes: map[int]vote{}}
		s.tellAll(vote{Motion: invite, Ballot: b})
		s.attend()
		why := s.hold()
		if s.upset && s.draft.Members == failed.Members && s.cause != nil {
			why = s.cause // it would only fail a third time
		}
		switch failed = s.draft; {
		case s.closed || s.decision != nil:
			return
		case s.promised != b:
			for rank := range s.votes {
				s.tell(rank, vote{Motion: invite, Ballot: s.promised}, nil)
			}
			return
		case why != nil || s.over():
			for _, rank := range s.members {
				if s.came(rank) || s.draft.has(rank) {
					s.tell(rank, vote{Motion: adjourn, Ballot: b}, why)
				} else { // it may be on its way, and have better luck
					s.tell(rank, vote{Motion: adjourn, Ballot: b}, nil)
				}
			}
			return
		}
	}
}

// hold takes a ballot as far as it goes. It returns an error if another would be of no use.
func (s *shrink) hold() *fault.Error {
	b := s.leading
	sent := func(m motion) func(int) bool { return func(rank int) bool { return s.votes[rank].Motion == m } }

	// Those who missed an earlier plan have had their time.
	awaited := s.members
	if s.attempt != nil {
		awaited = s.attempt.plan.ranks()
	}
	accounted := every(awaited, func(rank int) bool { return s.came(rank) || s.fates[rank] })
	s.awaitUntil(&s.closes, s.orOvertaken(func() bool { return accounted() && s.quorum() }))
	if s.over() || !s.leads(b) {
		return nil
	}
	present := slices.DeleteFunc(slices.Clone(s.members), func(rank int) bool { return !s.came(rank) })
	if !s.quorum() {
		silent := s.missing(s.came)
		return fault.New(opShrink, fault.ErrTimeout, "%d of the %d ranks came, which is no majority, and there was no word from %s",
			len(present), s.job.Ranks, fault.NameRanks(silent)).
			Blame(silent...).Advise("have them call Shrink or Close, or end their processes, and shrink again")
	}

	// What was accepted last may have been decided, and so must be again.
	var last vote
	for _, v := range s.votes {
		if v.Accepted.after(last.Accepted) || v.Accepted == last.Accepted && v.Plan != (plan{}) {
			last = v
		}
	}
	if last.Plan == (plan{}) {
		s.draw(present)
		allReady := every(present, sent(ready))
		if !s.awaitWork(s.orOvertaken(func() bool { return s.upset || allReady() }), present...) || s.upset || !s.leads(b) {
			return nil
		}
		last.Plan = s.draft
	}

	// A quorum would do, but then signposts would have to stand for the rest.
	s.tellAll(vote{Motion: propose, Ballot: b, Plan: last.Plan})
	s.awaitWork(s.orOvertaken(every(present, func(rank int) bool { return sent(accept)(rank) || s.fates[rank] })), present...)
	// A death since the roll call excuses nobody: that rank may first have made a job with one that had accepted.
	if !s.over() && s.leads(b) && (s.majority(sent(accept)) || every(present, sent(accept))()) {
		s.learn(s.job.Rank, vote{Plan: last.Plan, Unanimous: len(s.missing(sent(accept))) == 0})
	}
	return nil
}

func (s *shrink) came(rank int) bool { _, ok := s.votes[rank]; return ok }

// missing lists the ranks that are not in, and may be alive.
func (s *shrink) missing(in func(rank int) bool) []int {
	return slices.DeleteFunc(slices.Clone(s.members), func(rank int) bool { return in(rank) || s.fates[rank] })
}

// draw makes a plan of some ranks, and has them set it up.
func (s *shrink) draw(members []int) {
	s.draft = plan{Made: s.leading, Root: s.votes[members[0]].Door}
	for _, rank := range members {
		s.draft.add(rank)
	}
	v := vote{Motion: prepare, Ballot: s.leading, Plan: s.draft}
	rand.Read(v.Salt[:])
	s.broadcast(s.links(members), v.frame(nil))
	s.hear(s.job.Rank, v, nil)
}

// orOvertaken returns the end of a leader's wait.
func (s *shrink) orOvertaken(done func() bool) func() bool {
	return func() bool {
		s.sweep()
		return !s.leads(s.leading) || done()
	}
}

// quorum reports whether a roll call may end with the ranks that came. Most of those that may be alive
// would not do: the dead may have made a job with the silent.
func (s *shrink) quorum() bool { return s.majority(s.came) || len(s.missing(s.came)) == 0 }

// majority reports whether most ranks are in, or half with rank 0.
func (s *shrink) majority(in func(rank int) bool) bool {
	count := 0
	for _, rank := range s.members {
		if in(rank) {
			count++
		}
	}
	return 2*count > s.job.Ranks || 2*count == s.job.Ranks && in(0)
}

// every returns a test of whether ok holds for all of some ranks. Each use begins where
// the last one failed, so that a wait for many ranks takes linear time.
func every(ranks []int, ok func(rank int) bool) func() bool {
	at := 0
	return func() bool {
		for range ranks {
			if !ok(ranks[at]) {
				return false
			}
			at = (at + 1) % len(ranks)
		}
		return true
	}
}
