package faulttest

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/ranktest"
)

// A kind is what happens to a victim.
type kind string

const (
	killed  kind = "kill"
	stopped kind = "stop"
	paused  kind = "pause" // it is stopped and soon continued
	cut     kind = "cut"   // its host is
	lossy   kind = "loss"  // its host's link is, for a while
	closed  kind = "close" // another goroutine closes its world
	absent  kind = "absent"

	overslept kind = "sleep" // it is stopped, and continued once a peer has masked it
)

func (k kind) harmless() bool { return k == paused || k == lossy }

// A fault is a job and its mishap.
type fault struct {
	Seed    uint64
	Kind    kind
	Ranks   int
	Islands int
	Hosts   ranktest.Shape // nil for this one
	Timeout time.Duration

	Maskable bool // the job decodes through the fault, and shrinks
	Large    bool // its steps can fill sockets, and outgrow a new heap

	Victim int
	Phase  phase
	Call   int           // of that phase, from 0
	Delay  time.Duration // into the call; if it returns sooner, the fault comes then
	Lasts  time.Duration // if it is harmless, or beyond the masking of one that oversleeps
	Loss   float64
}

// Only a job that must run into its timeout gets a short one.
const shortTimeout, hangsAfter, longTimeout = 2 * time.Second, 45 * time.Second, time.Minute

// drawFault takes kinds and phases in turn, so that a few consecutive seeds have all of each.
func drawFault(seed uint64, mostRanks int, kinds ...kind) *fault {
	random := rand.New(rand.NewPCG(seed, 0))
	p := phases[seed%uint64(len(phases))]
	f := &fault{
		Seed: seed, Kind: kinds[seed%uint64(len(kinds))], Ranks: 2 + random.IntN(mostRanks-1), Islands: 1, Timeout: longTimeout,
		Phase: p.phase, Call: random.IntN(p.calls), Delay: between(random, 2*time.Microsecond, time.Millisecond),
	}
	f.Victim = random.IntN(f.Ranks)
	if f.Phase == joining {
		f.Delay = between(random, 200*time.Microsecond, 20*time.Millisecond)
	}
	switch f.Kind {
	case paused:
		f.Lasts = between(random, time.Millisecond, 1500*time.Millisecond)
	case lossy:
		f.Lasts, f.Loss = between(random, 100*time.Millisecond, time.Second), pick(random, 0.02, 0.1, 0.3, 1)
	case cut:
		f.Loss = 1
	}
	if f.silent() {
		f.Timeout = shortTimeout
	}
	if f.Loss > 0 || random.IntN(3) > 0 {
		f.Islands = min(f.Ranks, 2+random.IntN(2))
	}
	if f.Loss > 0 || f.Islands > 1 && random.IntN(2) == 0 {
		for rank := range f.Ranks {
			f.Hosts = append(f.Hosts, pick(rand.New(rand.NewPCG(seed, 3)), rank*f.Islands/f.Ranks, rank%f.Islands))
		}
	}
	return f
}

func between(random *rand.Rand, least, most time.Duration) time.Duration {
	return time.Duration(float64(least) * math.Pow(float64(most/least), random.Float64()))
}

// silent reports whether the others may learn of the fault only by their timeout. A rank that dies
// before it has met them looks like one that is slow to start.
func (f *fault) silent() bool {
	return f.Kind == stopped || f.Kind == overslept || f.Kind == cut || f.Kind == absent || f.Kind == killed && f.Phase == joining
}

// limit returns how soon all survivors fail. After a timeout they ask who is late, and Join also says goodbye.
func (f *fault) limit() time.Duration {
	if f.silent() {
		return f.Timeout + 2500*time.Millisecond
	}
	return time.Second
}

// lostTo returns the ranks that the fault takes from one that survives it.
func (f *fault) lostTo(rank int) (lost []int) {
	if f.Kind != cut {
		return []int{f.Victim}
	}
	for peer, host := range f.Hosts {
		if apart := f.Hosts[f.Victim]; (host == apart) != (f.Hosts[rank] == apart) {
			lost = append(lost, peer)
		}
	}
	return lost
}

// hostOf returns the name of the first rank's host.
func (f *fault) hostOf(ranks []int) string {
	if f.Hosts != nil && len(ranks) > 0 {
		return fmt.Sprint("node", f.Hosts[ranks[0]])
	}
	name, _ := os.Hostname() // as Plait does
	return name
}

// An outcome is how a rank's job went.
type outcome struct {
	Ended, Closed time.Time // when its last call returned, and Close
	Phase         phase     // of that call
	Error         string
	Op, Kind      string // of Plait's error; any other is a wrong result
	Blamed        []int
	Broken        []string // promises about Close
	served
}

// work is a rank's job. The victim makes the chosen call through strike, which gets a nil world in Join.
func (f *fault) work(ctx context.Context, config plait.Config, largest, rank int, strike func(*plait.World, func() error) error) (o outcome) {
	w, calls := &worker{largest: largest}, 0
	w.around = func(p phase, call func() error) error {
		if p != leaving {
			o.Phase = p
		}
		if p == f.Phase && rank == f.Victim {
			if calls++; calls == f.Call+1 {
				return strike(w.world, call)
			}
		}
		return call()
	}
	config.Timeout = f.Timeout
	err := w.around(joining, func() (err error) { w.world, err = plait.Join(ctx, config); return err })
	if err == nil && f.Maskable {
		err = f.serve(ctx, w, &o.served)
	} else if err == nil {
		_ = w.round(ctx, f.Seed) // it stays in w
		w.call(ctx, collecting, w.world.Team(), func() error { return w.world.Team().Barrier(ctx) })
		err = w.err
	}
	if o.Ended = time.Now(); err != nil {
		o.Error = err.Error()
	}
	if e, ok := errors.AsType[*plait.Error](err); ok {
		o.Op, o.Kind, o.Blamed = e.Op, e.Kind.Error(), e.Ranks
		if w.world != nil && w.world.Err() == nil {
			o.Broken = append(o.Broken, "the world has not failed")
		}
	}
	if w.world != nil {
		if err := w.around(leaving, w.world.Close); err != nil {
			o.Broken = append(o.Broken, "Close failed: "+err.Error())
		}
	}
	o.Closed = time.Now()
	return o
}

// loaded is what a busy machine may add to any time.
const loaded = 5 * time.Second

// judge lists the promises that a survivor's outcome breaks.
func (f *fault) judge(rank int, r result) (broken []string) {
	o, struck := r.outcomes[rank], r.struck
	want := func(kept bool, format string, args ...any) {
		if !kept {
			broken = append(broken, fmt.Sprintf(format, args...))
		}
	}
	broken = o.Broken
	want(o.Closed.Sub(o.Ended) < 4*time.Second+loaded, "Close took %v", o.Closed.Sub(o.Ended))
	switch {
	case f.Maskable:
		f.judgeMasked(rank, r, want)
		return broken
	case o.Error == "":
		// A victim that is closing something may have done its part, but the last barrier needs it.
		want(f.Kind.harmless() || f.Phase == leaving, "it finished without the victim")
		return broken
	case o.Kind == "":
		return append(broken, "a wrong result passed for a success")
	case f.Kind.harmless():
		return append(broken, "it failed")
	}
	want(o.Ended.Sub(struck) < f.limit()+loaded, "it failed %v after the fault", o.Ended.Sub(struck))
	want(o.Kind == plait.ErrPeerLost.Error() || o.Kind == plait.ErrTimeout.Error() && f.silent(), "its error is of the wrong kind")
	want(o.Op != "", "its error names no operation")
	want(o.Phase == joining || strings.Contains(o.Error, " on "+f.hostOf(o.Blamed)), "its error does not name the host")
	want(r.blamesWell(o, f.lostTo(rank)), "it blames %v, and has lost %v", o.Blamed, f.lostTo(rank))
	return broken
}

// blamesWell reports whether an outcome blames lost ranks, and no bystander.
func (r result) blamesWell(o *outcome, lost []int) bool {
	isLost := func(rank int) bool { return slices.Contains(lost, rank) }
	if o.Phase != joining || o.Kind != plait.ErrTimeout.Error() {
		return len(o.Blamed) > 0 && !slices.ContainsFunc(o.Blamed, func(rank int) bool { return !isLost(rank) })
	}
	// A timeout in Join can only list those that have not come. They may be waiting for a lost rank
	// themselves, or have given up on it before this one came.
	return slices.ContainsFunc(o.Blamed, func(rank int) bool {
		return isLost(rank) || r.outcomes[rank] != nil && r.outcomes[rank].Kind == plait.ErrPeerLost.Error()
	})
}
