package plait

import (
	"context"
	"os"
	"slices"
	"sync"

	"github.com/plait-comm/plait/internal/bootstrap"
	"github.com/plait-comm/plait/internal/core"
	"github.com/plait-comm/plait/internal/settings"
)

// World is one rank's membership of a job. A process may hold several.
type World struct{ core *core.World }

// Join returns once every rank has joined. All must be on GPUs, or all on host memory.
// Ranks that can map each other's memory, on one host or over NVLink between hosts, form
// an island; see [Team.SplitIsland].
func Join(ctx context.Context, c Config) (*World, error) {
	job, err := c.job()
	if err != nil {
		return nil, err
	}
	options, err := c.options(job)
	if err != nil {
		return nil, core.Withdraw(ctx, job, options.Timeout, err)
	}
	w, err := core.Join(ctx, options)
	if err != nil {
		return nil, err
	}
	return &World{w}, nil
}

// Launched reports whether a launcher started this process as a rank of a job.
func Launched() bool {
	_, found, err := bootstrap.FromEnvironment(os.Getenv, settings.Get("PLAIT_SECRET"))
	return found || err != nil // Join returns the error
}

// Run runs a job whose ranks are goroutines of this process. Each joins with c,
// calls f, waits for its queued work and closes its world. When one fails, the
// others' calls fail too, and Run returns the error that came first. If f shrinks its
// world, Run waits for the last world's work instead, and closes them all.
func Run(ctx context.Context, ranks int, c Config, f func(context.Context, *World) error) error {
	if err := bootstrap.CheckRanks("run", ranks); err != nil {
		return err
	}
	c.ID, c.Ranks, c.Root = NewID(), ranks, ""
	var (
		all, working sync.WaitGroup
		once         sync.Once
		first        error
	)
	note := func(err error) {
		if err != nil {
			once.Do(func() { first = err })
		}
	}
	working.Add(ranks)
	for rank := range ranks {
		c := c
		c.Rank = rank
		all.Go(func() {
			leave := sync.OnceFunc(working.Done)
			defer leave()
			w, err := Join(ctx, c)
			if note(err); err != nil {
				return
			}
			wait := func() {} // a panic waits for nobody
			defer func() { note(w.core.CloseAllAfter(wait)) }()
			if err = f(ctx, w); err == nil {
				err = w.core.Latest().Sync(ctx, "run")
			}
			if note(err); err != nil {
				w.core.Latest().Abort(err)
			}
			// A GPU's driver releases once all kernels of the process have ended, and meanwhile
			// holds up the launches that they may be waiting for.
			wait = func() { leave(); working.Wait() }
		})
	}
	all.Wait()
	return first
}

// Team returns the team of all ranks.
func (w *World) Team() *Team { return (*Team)(w.core.Team()) }

// Device describes where a rank works.
type Device struct {
	GPU     bool
	Ordinal int // of a GPU, among those that this process sees
	Name    string
}

// Device returns this rank's device.
func (w *World) Device() Device {
	info := w.core.Device()
	return Device{info.GPU, info.Ordinal, info.Name}
}

// Err returns the error with which the world failed or was closed, or nil while
// it works. It does not wait for queued work.
func (w *World) Err() error { return w.core.Err() }

// Abort fails the world on every rank, giving why as the reason, and so ends all
// waits; the peers' maskable exchanges go on without this rank.
// It frees nothing, so a watchdog may call it at any time.
func (w *World) Abort(why error) { w.core.Abort(why) }

// Shrink returns a new world of the ranks that call it, in their old order, each with its device
// and settings. Any rank may be missing, rank 0 too. If this world still works, Shrink fails it on
// every rank. Its queued work has ended when Shrink returns. Its memory stays until its Close, which
// must not come before Shrink, and the new world's calls take that as they take any memory.
//
// Ranks that have died or closed cost no wait. One that is silent is waited for as long as
// Config.Timeout, or half of the time until ctx's deadline if that is less, and then left out: its own
// Shrink returns [ErrPeerLost]. While one is silent, the new world needs most of all ranks, or half
// with rank 0; otherwise Shrink returns [ErrTimeout], and may be called again.
// No two worlds from one are ever alive together. ctx or Close ends the call; Abort does not.
func (w *World) Shrink(ctx context.Context) (*World, error) {
	next, err := w.core.Shrink(ctx)
	if err != nil {
		return nil, err
	}
	return &World{next}, nil
}

// FormerRanks returns, for each rank of a world from [World.Shrink], its number in the
// world that was shrunk. For a world from Join it returns nil.
func (w *World) FormerRanks() []int { return slices.Clone(w.core.FormerRanks()) }

// Close releases everything, in all teams, so nothing may still be using a buffer or a batch.
// It needs no peer, ends any call or queued work that is waiting for one, and may
// be called again or from another goroutine. [Team.Sync] first lets work finish.
func (w *World) Close() error { return w.core.Close() }
