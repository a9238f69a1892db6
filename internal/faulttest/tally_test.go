package faulttest

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/plait-comm/plait"
)

// A result is what came of a fault.
type result struct {
	outcomes []*outcome // by rank; nil for one that has none
	struck   time.Time
	late     bool // the victim's call had returned
}

// A tally judges faults, and counts them.
type tally struct {
	mu     sync.Mutex
	counts map[kind]map[phase][2]int // passed, and made
	delays map[kind][]time.Duration  // until a survivor's error, or its mask
	late   int
}

func (y *tally) add(t *testing.T, f *fault, run func(*testing.T) result) {
	r := run(t)
	// On a busy machine, a job may run into a short timeout with no help.
	for r.timedOutEarly(f) && f.Timeout < longTimeout/4 && !t.Failed() {
		t.Logf("a timeout of %v is too short here", f.Timeout)
		f.Timeout *= 2
		r = run(t)
	}
	if r.struck.IsZero() {
		t.Error("the victim did not come to its call")
	}
	var (
		story  strings.Builder
		delays []time.Duration
	)
	for rank, o := range r.outcomes {
		if o == nil || !f.survives(rank) {
			continue
		}
		for _, broken := range f.judge(rank, r) {
			t.Errorf("rank %d: %s", rank, broken)
		}
		fmt.Fprintf(&story, "\nrank %d, in %s after %v: %s", rank, o.Phase, o.Ended.Sub(r.struck).Round(time.Millisecond), cmp.Or(o.Error, "finished"))
		if o.Masked != nil {
			fmt.Fprintf(&story, "; it masked %v after %v", o.Masked, o.MaskedAt.Sub(r.struck).Round(time.Millisecond))
			delays = append(delays, o.MaskedAt.Sub(r.struck))
		} else if o.Error != "" && (f.Kind != killed || !f.silent()) {
			delays = append(delays, o.Ended.Sub(r.struck))
		}
	}
	slow := slices.ContainsFunc(delays, func(d time.Duration) bool { return d > f.limit() })
	if t.Failed() || slow || *faults == 1 {
		test := strings.TrimSuffix(t.Name(), fmt.Sprint("/", f.Seed))
		t.Logf("%+v%s\nreplay: go test ./internal/faulttest -run '%s$' -faults 1 -seed %d -count 20", *f, &story, test, f.Seed)
	}

	y.mu.Lock()
	defer y.mu.Unlock()
	if y.counts == nil {
		y.counts, y.delays = map[kind]map[phase][2]int{}, map[kind][]time.Duration{}
	}
	if y.counts[f.Kind] == nil {
		y.counts[f.Kind] = map[phase][2]int{}
	}
	count := y.counts[f.Kind][f.Phase]
	if count[1]++; !t.Failed() {
		count[0]++
	}
	if y.counts[f.Kind][f.Phase], y.delays[f.Kind] = count, append(y.delays[f.Kind], delays...); r.late {
		y.late++
	}
}

// timedOutEarly reports whether a rank gave up on a wait that was half over before the fault.
func (r result) timedOutEarly(f *fault) bool {
	return slices.ContainsFunc(r.outcomes, func(o *outcome) bool {
		return o != nil && o.Kind == plait.ErrTimeout.Error() && (r.struck.IsZero() || o.Ended.Sub(r.struck) < f.Timeout/2)
	})
}

func (y *tally) String() string {
	kinds := slices.Sorted(maps.Keys(y.counts))
	text := fmt.Sprintf("faults passed and made, of which %d came as their call returned:\n%14s", y.late, "")
	for _, k := range kinds {
		text += fmt.Sprintf("%9s", k)
	}
	for _, p := range phases {
		if !slices.ContainsFunc(kinds, func(k kind) bool { return y.counts[k][p.phase][1] > 0 }) {
			continue
		}
		text += fmt.Sprintf("\n%-14s", p.phase)
		for _, k := range kinds {
			text += fmt.Sprintf("%9s", fmt.Sprint(y.counts[k][p.phase][0], "/", y.counts[k][p.phase][1]))
		}
	}
	for _, k := range kinds {
		if delays := slices.Sorted(slices.Values(y.delays[k])); delays != nil {
			at := func(percent int) time.Duration {
				return delays[(len(delays)-1)*percent/100].Round(100 * time.Microsecond)
			}
			text += fmt.Sprintf("\nfrom %s to a survivor's error or mask: median %v, 99%% %v, most %v, of %d", k, at(50), at(99), at(100), len(delays))
		}
	}
	return text
}
