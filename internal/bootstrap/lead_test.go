package bootstrap

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"github.com/plait-comm/plait/internal/fault"
)

func TestShrinkLeavesOneJob(t *testing.T) {
	checkDescriptors(t)
	together(t, map[string]func(*testing.T){
		"witnesses_gone": deathsMakeNoMajority, "outcome_unheard": memberThatHeardNoOutcomeGetsNoJob, "old_acceptance": oldAcceptanceMakesNoQuorum,
	})
}

func TestShrinkAgainAfterAccepting(t *testing.T) {
	checkDescriptors(t)
	together(t, map[string]func(*testing.T){
		"same_ballot": acceptanceOutlastsItsShrink,
		"no_quorum":   func(t *testing.T) { acceptedPlanOutlastsATimeout(t, true) },
		"then_close":  func(t *testing.T) { acceptedPlanOutlastsATimeout(t, false) },
	})
}

// voted waits until a leader has a rank's vote.
func voted(t *testing.T, leader *Mesh, rank int, m motion) {
	eventually(t, func() (is bool) {
		leader.update(func() { is = leader.shrink != nil && leader.shrink.votes[rank].Motion == m })
		return is
	})
}

// cut holds back what two ranks send each other, until heal or the sender's end.
func cut(t *testing.T, a, b *Mesh) (heal func()) {
	healed := make(chan struct{})
	for from, to := range map[*Mesh]int{a: b.job.Rank, b: a.job.Rank} {
		eventually(t, func() (idle bool) {
			from.update(func() {
				p := from.link(to)
				if idle = p.taken && p.writes.idle(); idle {
					from.enqueue(&p.writes, func() {
						select {
						case <-healed:
						case <-from.open.Done():
							_ = p.conn.Close()
						}
					})
				}
			})
			return idle
		})
	}
	return func() { close(healed) }
}

// Of those that went on without rank 0, two die and the third is cut off from it.
func deathsMakeNoMajority(t *testing.T) {
	meshes := joinApart(t, []int{0, 1, 2, 3})
	hurry(meshes...)
	sever(meshes[0])
	next := shrinkTo(t.Context(), t, meshes, 1, 2, 3)
	for _, m := range []*Mesh{meshes[1], meshes[2], next[0], next[1]} {
		kill(t, m)
	}
	shrinkTo(t.Context(), t, next, 2)

	unanswered, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(meshes[3].address, 0)))
	if err != nil {
		t.Fatal(err)
	}
	defer unanswered.Close()
	meshes[0].update(func() { meshes[0].roster[3].Port = unanswered.Addr().(*net.TCPAddr).AddrPort().Port() })
	expect(t, shrinkOne(t.Context(), t, meshes[0], nil).err, fault.ErrTimeout, []int{3})
}

// Rank 2 has set up the plan when it is cut off, and gives up. The others find it gone from the next job.
func memberThatHeardNoOutcomeGetsNoJob(t *testing.T) {
	meshes, results := joinApart(t, []int{0, 1, 2}), make([]shrunk, 3)
	hurry(meshes...)
	each(3, func(rank int) {
		results[rank] = shrinkOneThen(t.Context(), t, meshes[rank], nil, func() {
			if rank == 0 {
				voted(t, meshes[0], 2, ready)
				mute(meshes[2])
			}
		})
	})
	first := []*Mesh{results[0].Mesh, results[1].Mesh}
	if !slices.Equal(results[0].members, meshes[0].members) || results[1].err != nil || results[2].err == nil {
		t.Fatalf("the ranks got %v", results)
	}
	shrinkTo(t.Context(), t, first, 0, 1)
	sever(meshes[2])
	others := slices.Concat(meshes[:2], first)
	each(len(others), func(i int) { must(t, others[i].Close()) })
	meshes[2].update(func() { meshes[2].closed, meshes[2].voter, meshes[2].timeout = false, voter{}, long })
	expect(t, shrinkOne(t.Context(), t, meshes[2], nil).err, fault.ErrPeerLost, []int{2}, "rank 2 was left out")
}

// Only rank 1 hears rank 0's proposal. It then goes on with ranks 2 and 3, which die.
func oldAcceptanceMakesNoQuorum(t *testing.T) {
	meshes, results := joinApart(t, []int{0, 1, 2, 3, 4}), make([]shrunk, 5)
	hurry(meshes[2:]...)
	meshes[0].update(func() { meshes[0].timeout = 40 * short })
	var heals [5]func()
	var once sync.Once
	var others sync.WaitGroup
	others.Add(3)
	each(6, func(rank int) {
		switch rank {
		case 0:
			results[0] = shrinkOneThen(t.Context(), t, meshes[0], nil, func() {
				for rank := 1; rank < 5; rank++ {
					voted(t, meshes[0], rank, ready)
				}
				for rank := 2; rank < 5; rank++ {
					cut(t, meshes[0], meshes[rank])
					heals[rank] = cut(t, meshes[1], meshes[rank])
				}
				go func() { voted(t, meshes[0], 1, accept); cut(t, meshes[0], meshes[1]) }()
			})
		case 4:
			shrinkOne(t.Context(), t, meshes[4], func(ctx context.Context, job Job) error {
				if job.Ranks == 3 {
					once.Do(func() { go func() { kill(t, meshes[4]); heals[2](); heals[3]() }() })
					<-ctx.Done()
				}
				return ctx.Err()
			})
		case 5:
			others.Wait()
			for _, m := range []*Mesh{meshes[2], meshes[3], results[2].Mesh, results[3].Mesh} {
				kill(t, m)
			}
		default:
			results[rank] = shrinkOne(t.Context(), t, meshes[rank], nil)
			others.Done()
		}
	})
	if results[0].err == nil || !slices.Equal(results[1].members, []int{1, 2, 3}) {
		t.Errorf("rank 0 got %v, and rank 1 got %v: %v", results[0].members, results[1].members, results[1].err)
	}
}

// Rank 1 accepts, its context ends while rank 2 is stopped for a moment, and it calls Shrink again.
func acceptanceOutlastsItsShrink(t *testing.T) {
	meshes, results := joinApart(t, []int{0, 1, 2}), make([]shrunk, 3)
	limit, stop := context.WithTimeout(t.Context(), long/4)
	defer stop()
	first, cancel := context.WithCancel(limit)
	defer cancel()
	each(3, func(rank int) {
		if rank == 1 {
			shrinkOne(first, t, meshes[1], nil)
		}
		results[rank] = shrinkOneThen(limit, t, meshes[rank], nil, func() {
			if rank != 0 {
				return
			}
			voted(t, meshes[0], 1, ready)
			voted(t, meshes[0], 2, ready)
			meshes[2].mu.Lock() // stopped
			go func() {
				defer meshes[2].mu.Unlock()
				voted(t, meshes[0], 1, accept)
				cancel()
				eventually(t, func() (back bool) {
					meshes[0].update(func() { back = meshes[0].shrink.votes[1].Accepted.Round > 0 })
					return back
				})
			}()
		})
	})
	if last := meshes[0].promised; results[0].err != nil || results[2].err != nil || last.Round != 1 {
		t.Errorf("ranks 0 and 2 got %v and %v, in ballot %v", results[0].err, results[2].err, last)
	}
	expect(t, results[1].err, fault.ErrPeerLost, []int{1}, "it gave up before they had agreed")
}

// Rank 2 is late, and rank 1 dies between ready and accept.
func acceptedPlanOutlastsATimeout(t *testing.T, again bool) {
	meshes, results := joinApart(t, []int{0, 1, 2}), make([]shrunk, 3)
	hurry(meshes...)
	each(2, func(rank int) {
		results[rank] = shrinkOneThen(t.Context(), t, meshes[rank], nil, func() {
			if rank == 0 {
				voted(t, meshes[0], 1, ready)
				mute(meshes[1])
				go func() { voted(t, meshes[0], 0, accept); kill(t, meshes[1]) }()
			}
		})
	})
	if expect(t, results[0].err, fault.ErrTimeout, []int{2}); !again {
		return
	}
	each(2, func(i int) { results[2*i] = shrinkOne(t.Context(), t, meshes[2*i], nil) })
	if !slices.Equal(results[0].members, []int{0, 1}) {
		t.Errorf("rank 0 got %v, %v", results[0].members, results[0].err)
	}
	expect(t, results[2].err, fault.ErrPeerLost, []int{2}, "was left out")
}
