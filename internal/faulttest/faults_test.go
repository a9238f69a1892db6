package faulttest

import (
	"cmp"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/plait-comm/plait/internal/ranktest"
	"github.com/plait-comm/plait/internal/testenv"
)

// jobsAtOnce is above the number of cores, since many jobs sleep until their timeout.
const jobsAtOnce = 4

func TestFaults(t *testing.T) {
	makeFaults(t, 12, func(seed uint64) *fault { return drawFault(seed, 6, killed, stopped, paused, killed, cut, lossy) })
}

// makeFaults makes a sample of so many faults in processes, or as many as the flag says.
func makeFaults(t *testing.T, sample int, draw func(seed uint64) *fault) {
	skipUnderRace(t)
	t.Parallel()
	var (
		all   sync.WaitGroup
		tally tally
	)
	turns := make(chan struct{}, jobsAtOnce)
	for i := range uint64(cmp.Or(*faults, sample)) {
		f := draw(*firstSeed + i)
		turns <- struct{}{}
		all.Go(func() {
			defer func() { <-turns }()
			t.Run(fmt.Sprint(f.Seed), func(t *testing.T) { tally.add(t, f, f.inProcesses) })
		})
	}
	all.Wait()
	t.Log(tally.String())
}

// inProcesses runs the job, and makes the fault.
func (f *fault) inProcesses(t *testing.T) (r result) {
	var (
		cmds    []*exec.Cmd
		network *ranktest.Network
	)
	if f.Hosts == nil {
		cmds = localRanks(t, f.Ranks, self(t))
	} else {
		network = ranktest.NewNetwork(t, f.Islands, ranktest.IPv4)
		cmds = network.Ranks(f.Hosts, []string{self(t)})
	}
	if f.Loss > 0 {
		if err := network.SetLoss(f.Hosts[f.Victim], 0); err != nil {
			testenv.Missing(t, "netns", err.Error())
		}
	}
	dir := t.TempDir()
	ranks := start(t, cmds, order{Fault: f}, dir)
	victim := ranks[f.Victim]
	hang := time.AfterFunc(hangsAfter, func() {
		for _, p := range ranks {
			_ = p.Process.Signal(unix.SIGQUIT) // for its stacks
		}
		_ = victim.Process.Signal(unix.SIGCONT)
	})
	defer hang.Stop()

	acted := f.act(t, victim, network)
	r.outcomes = make([]*outcome, f.Ranks)
	hear := func(rank int) {
		for n := (news{}); ranks[rank].told.Decode(&n) == nil; n = (news{}) {
			r.outcomes[rank], r.struck, r.late = n.Outcome, cmp.Or(r.struck, n.Strike), r.late || n.Late
		}
		if err := ranks[rank].Wait(); err != nil && f.survives(rank) {
			t.Errorf("rank %d hung or crashed: %v\n%s", rank, err, &ranks[rank].log)
		}
	}
	for rank := range ranks {
		if rank != f.Victim {
			hear(rank)
		}
	}
	if f.Kind == stopped {
		_ = victim.Process.Kill()
	}
	if hear(f.Victim); f.Kind == cut && !r.struck.IsZero() {
		r.struck = acted
	}
	files, _ := filepath.Glob(filepath.Join(dir, "*"))
	shared, _ := filepath.Glob("/dev/shm/*plait*")
	if left := slices.Concat(files, shared); len(left) > 0 {
		t.Errorf("the job left %v", left)
	}
	return r
}

// act waits until the victim has stopped or ended, does the test's part of the fault, and returns when that began.
func (f *fault) act(t *testing.T, victim *process, network *ranktest.Network) time.Time {
	for unix.Waitid(unix.P_PID, victim.Process.Pid, new(unix.Siginfo), unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil) == unix.EINTR {
		continue
	}
	setLoss := func(share float64) {
		if err := network.SetLoss(f.Hosts[f.Victim], share); err != nil {
			t.Fatal(err)
		}
	}
	began := time.Now()
	switch f.Kind {
	case paused:
		time.Sleep(f.Lasts)
		_ = victim.Process.Signal(unix.SIGCONT)
	case cut, lossy:
		setLoss(f.Loss)
		if _ = victim.Process.Signal(unix.SIGCONT); f.Kind == lossy {
			time.Sleep(f.Lasts)
			setLoss(0)
		}
	}
	return began
}

func (f *fault) survives(rank int) bool {
	return rank != f.Victim || f.Kind.harmless() || f.Kind == cut || f.Kind == overslept
}
