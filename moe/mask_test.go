package moe_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/core"
	"github.com/plait-comm/plait/internal/moecheck"
	"github.com/plait-comm/plait/internal/ranktest"
	"github.com/plait-comm/plait/internal/sys/libcuda"
	"github.com/plait-comm/plait/internal/wire"
	"github.com/plait-comm/plait/moe"
)

// withMasks runs a test in one island and in two, on host memory and GPUs.
func withMasks(t *testing.T, test func(t *testing.T, d ranktest.Device)) {
	ranktest.EverywhereAtOnce(t, func(t *testing.T, d ranktest.Device) {
		if d.Wire == "fabric" || testing.Short() && d.Wire == "tcp" && !d.GPU {
			t.Skip("slow")
		}
		test(t, d)
	})
}

// A crew is the ranks of a test, which meet without their world.
type crew struct {
	mu       sync.Mutex
	meetings map[string]*sync.WaitGroup
}

// meet returns once so many ranks have come to the meeting of that name.
func (c *crew) meet(name string, ranks int) {
	c.mu.Lock()
	if c.meetings[name] == nil {
		if c.meetings == nil {
			c.meetings = map[string]*sync.WaitGroup{}
		}
		c.meetings[name] = new(sync.WaitGroup)
		c.meetings[name].Add(ranks)
	}
	meeting := c.meetings[name]
	c.mu.Unlock()
	meeting.Done()
	meeting.Wait()
}

// run runs ranks whose worlds stay open until all are done. It ends the test at the first error, since the others may be in a meeting.
func (c *crew) run(t *testing.T, d ranktest.Device, ranks int, rank ranktest.Rank) {
	t.Helper()
	d.Errors(t, ranks, func(ctx context.Context, world *plait.World) error {
		if err := rank(ctx, world); err != nil {
			panic(fmt.Sprintf("%s: rank %d: %v", t.Name(), world.Team().Rank(), err))
		}
		return nil
	})
}

// leave closes a world, but releases its device only after wait: a GPU would hold up the other ranks.
func leave(world *plait.World, wait func()) error {
	return (*core.Team)(world.Team()).World().CloseAfter(wait)
}

// wantPartial checks that a call, or on a GPU the Sync after it, says which ranks are masked.
func wantPartial(ctx context.Context, world *plait.World, err error, masked ...int) error {
	if errSync := world.Team().Sync(ctx); world.Device().GPU && (err == nil || errors.Is(err, plait.ErrPartial)) {
		err = errSync
	} else if errSync != nil {
		return errSync
	}
	e, _ := errors.AsType[*plait.Error](err)
	if err == nil && masked == nil || errors.Is(err, plait.ErrPartial) && slices.Equal(e.Ranks, masked) {
		return nil
	}
	return errors.Join(fmt.Errorf("want a result without ranks %v, and got", masked), err)
}

func unlessPartial(err error) error {
	if errors.Is(err, plait.ErrPartial) {
		return nil
	}
	return err
}

func TestMaskableExchangeGivesTheSameResults(t *testing.T) {
	withMasks(t, func(t *testing.T, d ranktest.Device) {
		const ranks = 3
		count, work := uint64(6), 1<<15
		if d.GPU && !d.Fake {
			count, work = 24, 1<<20
		}
		var refs []*moecheck.Reference
		for seed := range count {
			c := randomFixedCase(seed, ranks, max(3, d.SMs/ranks-1), work)
			c.Spec.Maskable = true
			for _, choices := range c.Choices {
				for i, expert := range choices {
					if slices.Contains(choices[i-i%c.Spec.TopK:i], expert) {
						choices[i] = -1
					}
				}
			}
			refs = append(refs, moecheck.NewReference(c))
		}
		run := func(ctx context.Context, world *plait.World) error {
			// The team's mask stays allocated.
			if err := withLayer(ctx, world, refs[0], func(*moe.Exchange, *moecheck.Layer) error { return nil }); err != nil {
				return err
			}
			return verifyAll(refs...)(ctx, world)
		}
		if d.Run(t, ranks, run); d.Fake && d.Wire != "" {
			d.WithGPUDirect(wire.DMABuf).Run(t, ranks, run)
		}
	})
}

// Rank 1 goes between a dispatch and its combine. The others finish that layer, replay a graph that they
// captured before, make calls in halves, and shrink.
func TestMaskSkipsALostRank(t *testing.T) {
	const ranks, lost = 4, 1
	withMasks(t, func(t *testing.T, d ranktest.Device) {
		for i, how := range []string{"closes", "aborts", "is masked"} {
			whole := fixedCase(1, layouts[i], 9, 7, 0, 5)
			whole.Spec.Maskable, whole.Spec.MaxTokens, whole.Biases = true, 9, 1
			halfway := *whole
			halfway.Masked = []bool{lost: true}
			without := halfway
			without.Choices = slices.Clone(whole.Choices)
			without.Choices[lost] = nil
			refs := []*moecheck.Reference{moecheck.NewReference(whole), moecheck.NewReference(&halfway), moecheck.NewReference(&without)}

			var all crew
			all.run(t, d, ranks, func(ctx context.Context, world *plait.World) error {
				team := world.Team()
				l, errLayer := moecheck.NewLayer(ctx, world, refs[0])
				buffer, errAlloc := team.AllocLocal(ctx, 4*ranks, 0)
				ex, errNew := moe.New(ctx, team, whole.Spec)
				if err := errors.Join(errLayer, errAlloc, errNew); err != nil {
					return err
				}
				route, err := ex.Route(ctx, l.Choices)
				var batch moe.Batch
				dispatch := func() (err error) { batch, err = ex.Dispatch(ctx, route, l.Tokens); return err }
				combine := func() error { return ex.Combine(ctx, route, l.Results, l.Sums) }
				check := func() error { return errors.Join(l.CheckRoute(ctx, route), l.CheckBatch(ctx, batch), l.CheckSums(ctx)) }
				if err := errors.Join(err, dispatch(), combine(), check(), team.Barrier(ctx)); err != nil {
					return err
				}
				graph, err := moecheck.Capture(world, libcuda.CaptureThreadLocal, func() error {
					errDispatch, errCombine := dispatch(), combine()
					return errors.Join(unlessPartial(errDispatch), ex.CopyMask(ctx, buffer.Tensor(plait.Int32, 1, ranks)), errCombine)
				})
				if err := errors.Join(err, dispatch(), team.Sync(ctx)); err != nil {
					return err
				}
				all.meet("dispatched", ranks)
				done := func() { all.meet("done", ranks) }
				switch {
				case team.Rank() != lost && how == "is masked":
					err = ex.Mask(lost)
				case team.Rank() != lost:
				case how == "closes":
					return leave(world, func() { done(); _ = graph.Close(); all.meet("end", ranks) })
				case how == "aborts":
					world.Abort(errors.New("on purpose"))
					ranktest.Want(t, combine(), plait.ErrPeerLost, "on purpose")
					fallthrough
				default:
					done()
					return leave(world, func() { _ = graph.Close(); all.meet("end", ranks) })
				}

				mask := make([]int32, ranks)
				if err := steps(
					func() error { return err },
					func() error { l.Expect(refs[1]); return wantPartial(ctx, world, combine(), lost) }, check,
					func() error { l.Expect(refs[2]); return wantPartial(ctx, world, graph.Replay(), lost) }, check,
					func() error { return team.Copy(ctx, plait.HostMemory(mask), buffer.Memory) },
					func() (err error) { // on the other lane, for the first time
						if route, err = ex.Route(ctx, l.Choices); err == nil {
							batch, err = ex.SendDispatch(ctx, route, l.Tokens)
						}
						return err
					},
					func() error { return wantPartial(ctx, world, ex.Receive(ctx, route), lost) },
					func() error { return ex.SendCombine(ctx, route, l.Results, l.Sums) },
					func() error { return wantPartial(ctx, world, ex.Receive(ctx, route), lost) }, check,
				); err != nil {
					return fmt.Errorf("when rank %d %s: %w", lost, how, err)
				}
				if !slices.Equal(mask, []int32{0, 1, 0, 0}) || !slices.Equal(ex.Masked(), []int{lost}) {
					t.Errorf("when rank %d %s, the mask is %v on the device and %v on the host", lost, how, mask, ex.Masked())
				}
				ranktest.Want(t, ex.Unmask(ctx, lost), plait.ErrInvalid, "gone without rank 1", "shrink")
				if done(); how == "aborts" {
					ranktest.Want(t, team.Barrier(ctx), plait.ErrPeerLost, "on purpose")
				}
				defer all.meet("end", ranks)
				if err := graph.Close(); err != nil || how != "aborts" {
					return err
				}
				next, err := world.Shrink(ctx)
				if err != nil {
					return err
				}
				ranktest.Want(t, combine(), plait.ErrPeerLost, "shrinking")
				s, err := newServer(ctx, next, 16)
				if err == nil {
					err = s.step(ctx, 0, nil)
				}
				all.meet("shrunk", ranks-1)
				return errors.Join(err, next.Err())
			})
		}
	})
}

// A world announces only its first failure, and here not all its ranks are in the team, nor have their numbers there.
func TestMaskSkipsOneRankAfterAnotherOnSeveralHosts(t *testing.T) {
	d := ranktest.Device{Config: plait.Config{Device: "host", Timeout: time.Minute}}
	const ranks, outsider = 6, 5
	var all crew
	d.RunHosts(t, ranktest.Islands(2, 1, 1, 2), func(ctx context.Context, world *plait.World) error {
		defer all.meet("done", ranks)
		rank := world.Team().Rank()
		team, err := world.Team().Split(ctx, rank/outsider, -rank)
		var s *server
		if err == nil {
			s, err = newServerOf(ctx, world, team, 16)
		}
		var want []int
		for round, goes := range []int{outsider, 0, 3} {
			if all.meet(fmt.Sprint(round), ranks); rank == goes {
				world.Abort(errors.New("on purpose"))
				s = nil
			}
			all.meet(fmt.Sprint(round, "after"), ranks)
			if goes != outsider {
				want = slices.Insert(want, 0, 4-goes)
			}
			if s != nil && err == nil {
				if err = s.step(ctx, round, nil); err == nil && !slices.Equal(s.ex.Masked(), want) {
					err = fmt.Errorf("masked ranks %v, want %v", s.ex.Masked(), want)
				}
			}
		}
		return err
	})
}

// A caller that never looks at the mask cannot get a partial result to the host without an error.
func TestPartialResultIsNeverPlainSuccess(t *testing.T) {
	ranktest.OnDevicesAtOnce(t, func(t *testing.T, d ranktest.Device) {
		var all crew
		all.run(t, d, 2, func(ctx context.Context, world *plait.World) error {
			s, err := newServer(ctx, world, 16)
			if err := errors.Join(err, s.step(ctx, 0, nil)); err != nil {
				return err
			}
			if s.team.Rank() == 1 {
				return leave(world, func() { all.meet("done", 2) })
			}
			defer all.meet("done", 2)
			layer := func() error {
				batch, err := s.ex.Dispatch(ctx, s.route, moe.Tokens{Rows: s.tokens})
				return errors.Join(unlessPartial(err), s.ex.Combine(ctx, s.route, moe.Results{Rows: batch.Rows}, moe.Sums{Rows: s.sums}))
			}
			graph, err := moecheck.Capture(world, libcuda.CaptureThreadLocal, layer)
			if err != nil {
				return err
			}
			read := func() error { return s.team.Copy(ctx, plait.HostMemory(make([]byte, s.sums.Len())), s.sums.Memory) }
			for _, wait := range []func() error{read, func() error { return s.team.Sync(ctx) }, read} {
				ranktest.Want(t, errors.Join(graph.Replay(), wait()), plait.ErrPartial, "masked rank 1")
			}
			ranktest.Want(t, layer(), plait.ErrPartial, "combine", "masked rank 1")
			return errors.Join(unlessPartial(s.team.Sync(ctx)), s.team.Sync(ctx), graph.Close())
		})
	})
}

// Rank 2 is masked while it lives. It then sends old calls into the heaps of ranks that have gone on.
func TestMaskedRankThatWakesSpoilsNothing(t *testing.T) {
	withMasks(t, func(t *testing.T, d ranktest.Device) {
		var all crew
		all.run(t, d, 3, func(ctx context.Context, world *plait.World) error {
			s, err := newServer(ctx, world, 64)
			if err != nil {
				return err
			}
			sleeper := s.team.Rank() == 2
			err = s.step(ctx, 0, func() {
				if all.meet("dispatched", 3); sleeper {
					all.meet("gone on", 3)
				} else {
					_ = s.ex.Mask(2) // the check of the mask below fails otherwise
				}
			})
			// The others' results are staged and sent, and wait to be received while rank 2 sends its own.
			for round := 1; round < 4 && err == nil; round++ {
				if s.betweenHalves = nil; round == 2 && !sleeper {
					halves := 0
					s.betweenHalves = func() {
						if halves++; halves == 2 {
							all.meet("gone on", 3)
							all.meet("woken", 3)
						}
					}
				}
				if round == 1 && sleeper {
					all.meet("woken", 3)
				}
				err = s.step(ctx, round, nil)
			}
			if want := map[bool][]int{false: {2}, true: {0, 1}}[sleeper]; !slices.Equal(s.ex.Masked(), want) {
				t.Errorf("rank %d has masked %v, want %v", s.team.Rank(), s.ex.Masked(), want)
			}
			return errors.Join(err, s.ex.Close(ctx), s.team.Barrier(ctx))
		})
	})
}

// Rank 2 makes no call. Rank 0 masks it at once, and so waits longer than the timeout for rank 1, which waits for rank 2.
func TestMaskSkipsASilentRank(t *testing.T) {
	withMasks(t, func(t *testing.T, d ranktest.Device) {
		if !d.GPU && d.Wire != "" || d.Fake && d.Wire == "" {
			t.Skip("slow")
		}
		d.Config.Timeout = 2 * time.Second
		var all crew
		all.run(t, d, 3, func(ctx context.Context, world *plait.World) error {
			s, err := newServer(ctx, world, 16)
			defer all.meet("done", 3)
			if all.meet("made", 3); err != nil || s.team.Rank() == 2 {
				return err
			}
			if s.team.Rank() == 0 {
				err = s.ex.Mask(2)
			} else {
				s.betweenHalves = func() { s.betweenHalves = nil; time.Sleep(200 * time.Millisecond) }
			}
			if err := errors.Join(err, s.step(ctx, 0, nil), s.step(ctx, 1, nil), world.Err()); err != nil || slices.Equal(s.ex.Masked(), []int{2}) {
				return err
			}
			return fmt.Errorf("masked ranks %v", s.ex.Masked())
		})
	})
}

// A rank whose own call fails gets its error, and the others go on without it.
func TestMaskSkipsARankThatFails(t *testing.T) {
	withMasks(t, func(t *testing.T, d ranktest.Device) {
		for _, c := range []struct {
			choices []int32
			kind    error
			says    string
		}{{[]int32{0, 9, 1}, plait.ErrInvalid, "chose expert 9"}, {[]int32{0, 0, 0}, plait.ErrOverflow, "more than 2 slots on rank 0"}} {
			var all crew
			all.run(t, d, 2, func(ctx context.Context, world *plait.World) error {
				defer all.meet("done", 2)
				s, err := newServer(ctx, world, 16)
				if err := errors.Join(err, s.step(ctx, 0, nil)); err != nil {
					return err
				}
				choices := slices.Repeat([]int32{-1}, serverTokens*serverTopK)
				if s.team.Rank() == 1 {
					copy(choices, c.choices)
				}
				err = s.team.Copy(ctx, s.choices.Memory, plait.HostMemory(choices))
				for range 2 {
					batch, errDispatch := s.ex.Dispatch(ctx, s.route, moe.Tokens{Rows: s.tokens})
					err = errors.Join(err, unlessPartial(errDispatch), unlessPartial(s.ex.Combine(ctx, s.route, moe.Results{Rows: batch.Rows}, moe.Sums{Rows: s.sums})))
				}
				if s.team.Rank() == 1 {
					ranktest.Want(t, s.team.Sync(ctx), c.kind, c.says)
					return nil
				}
				if err = errors.Join(err, unlessPartial(s.team.Sync(ctx)), s.step(ctx, 1, nil)); err == nil && !slices.Equal(s.ex.Masked(), []int{1}) {
					err = fmt.Errorf("masked ranks %v", s.ex.Masked())
				}
				return err
			})
		}
	})
}

// In a failed world, rank 1 refuses a layer and goes on to the next. Rank 0 must not take that for the first.
func TestMaskSkipsARankThatRefusesAlone(t *testing.T) {
	ranktest.OnDevicesAtOnce(t, func(t *testing.T, d ranktest.Device) {
		var all crew
		all.run(t, d, 3, func(ctx context.Context, world *plait.World) error {
			defer all.meet("done", 3)
			s, err := newServer(ctx, world, 16)
			if err != nil {
				return err
			}
			refuse := func() {
				_, err := s.ex.Dispatch(ctx, s.route, moe.Tokens{})
				ranktest.Want(t, err, plait.ErrInvalid, "Tokens.Rows")
			}
			refuse() // as all do, and so go on
			err = s.step(ctx, 0, nil)
			if all.meet("stepped", 3); err != nil || s.team.Rank() == 2 {
				world.Abort(errors.New("on purpose"))
				return err
			}
			if err := s.step(ctx, 1, nil); err != nil {
				return err
			}
			if s.team.Rank() == 1 {
				refuse()
				ranktest.Want(t, s.step(ctx, 3, nil), plait.ErrInvalid, "Tokens.Rows")
				return nil
			}
			if err = s.step(ctx, 2, nil); err == nil && !slices.Equal(s.ex.Masked(), []int{1, 2}) {
				err = fmt.Errorf("masked ranks %v", s.ex.Masked())
			}
			return err
		})
	})
}

// Nothing says when the rows of a call that is never received have landed.
func TestMaskableExchangeKeepsMemoryThatAWireMayWrite(t *testing.T) {
	d := ranktest.Device{Config: plait.Config{Device: "host", Transport: "tcp", Islands: 2, Timeout: time.Minute}, Wire: ranktest.Shuffled}
	d.Run(t, 2, func(ctx context.Context, world *plait.World) error {
		for _, unreceived := range []bool{false, true} {
			s, err := newServer(ctx, world, 1024)
			if err != nil {
				return err
			}
			before, _ := s.team.HeapUsage()
			if unreceived && s.team.Rank() == 0 {
				_, err = s.ex.SendDispatch(ctx, s.route, moe.Tokens{Rows: s.tokens})
			}
			if err := errors.Join(err, s.ex.Close(ctx)); err != nil {
				return err
			}
			if after, _ := s.team.HeapUsage(); (after == before) != unreceived {
				t.Errorf("with an unreceived call %v, the heap had %d bytes before Close and %d after", unreceived, before, after)
			}
		}
		return nil
	})
}

func TestMaskCalls(t *testing.T) {
	ranktest.OnDevicesAtOnce(t, func(t *testing.T, d ranktest.Device) {
		var all crew
		all.run(t, d, 2, func(ctx context.Context, world *plait.World) error {
			team, spec := world.Team(), moe.Spec{Experts: 2, TopK: 1, Hidden: 8, MaxTokens: 1, Maskable: true}
			_, err := moe.New(ctx, team, spec)
			ranktest.Want(t, err, plait.ErrInvalid, "Spec.Maskable", "set Spec.Fixed")
			spec.Fixed, spec.Maskable = true, false
			plain, errPlain := moe.New(ctx, team, spec)
			spec.Maskable = true
			other, errOther := moe.New(ctx, team, spec)
			s, err := newServer(ctx, world, 16)
			if err := errors.Join(errPlain, errOther, err); err != nil {
				return err
			}
			peer := 1 - team.Rank()
			for _, err := range []error{plain.Mask(peer), plain.Unmask(ctx, peer), plain.CopyMask(ctx, s.choices)} {
				ranktest.Want(t, err, plait.ErrInvalid, "set Spec.Maskable")
			}
			ranktest.Want(t, s.ex.Mask(team.Rank()), plait.ErrInvalid, "not the number of a peer")
			ranktest.Want(t, s.ex.Mask(2), plait.ErrInvalid, "2 is not")
			ranktest.Want(t, s.ex.Unmask(ctx, -1), plait.ErrInvalid, "-1 is not")
			ranktest.Want(t, s.ex.CopyMask(ctx, s.choices), plait.ErrInvalid, "must be 1 x 2")

			// Exchanges share the mask, and one that no call has acted on can be taken back.
			if err := other.Mask(peer); err != nil || !slices.Equal(s.ex.Masked(), []int{peer}) {
				return errors.Join(fmt.Errorf("masked ranks %v", s.ex.Masked()), err)
			}
			if err := errors.Join(s.ex.Unmask(ctx, peer), s.ex.Unmask(ctx, peer), s.step(ctx, 0, nil)); err != nil || s.ex.Masked() != nil {
				return errors.Join(fmt.Errorf("masked ranks %v", s.ex.Masked()), err)
			}

			// Another goroutine ends a wait.
			defer all.meet("done", 2)
			if team.Rank() == 1 {
				return nil
			}
			time.AfterFunc(20*time.Millisecond, func() { _ = s.ex.Mask(1) })
			start := time.Now()
			if err := s.step(ctx, 1, nil); err != nil || time.Since(start) < 30*time.Second {
				return err
			}
			return errors.New("the wait lasted until the timeout")
		})
	})
}

func TestCloseAndContextsEndAMaskedWait(t *testing.T) {
	withMasks(t, func(t *testing.T, d ranktest.Device) {
		for _, closes := range []bool{false, true} {
			var all crew
			all.run(t, d, 2, func(ctx context.Context, world *plait.World) error {
				s, err := newServer(ctx, world, 16)
				if err != nil || s.team.Rank() == 1 {
					all.meet("done", 2)
					return err
				}
				defer all.meet("done", 2)
				ctx, cancel := context.WithCancel(ctx)
				defer cancel()
				end, kind := cancel, context.Canceled
				if closes {
					end, kind = func() { _ = world.Close() }, plait.ErrClosed
				}
				s.betweenHalves = func() { time.AfterFunc(20*time.Millisecond, end) }
				ranktest.Want(t, s.step(ctx, 0, nil), kind)
				return nil
			})
		}
	})
}
