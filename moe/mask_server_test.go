package moe_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/bootstrap"
	"github.com/plait-comm/plait/internal/moecheck"
	"github.com/plait-comm/plait/internal/ranktest"
	"github.com/plait-comm/plait/internal/sys/libcuda/fake"
	"github.com/plait-comm/plait/moe"
)

const serverTokens, serverTopK, serverExperts = 6, 3, 2 // the last on each rank

// A server has new tokens and choices in each step, and experts that return their rows. So its results
// follow from its own mask alone, whatever those of its peers are.
type server struct {
	world                 *plait.World
	team                  *plait.Team
	ex                    *moe.Exchange
	route                 moe.Route
	choices, tokens, sums plait.Tensor
	betweenHalves         func() // if set, it splits its calls
}

func newServer(ctx context.Context, world *plait.World, hidden int) (*server, error) {
	return newServerOf(ctx, world, world.Team(), hidden)
}

func newServerOf(ctx context.Context, world *plait.World, team *plait.Team, hidden int) (*server, error) {
	s := &server{world: world, team: team}
	var err error
	tensor := func(t plait.DType, cols int) plait.Tensor {
		buffer, errAlloc := s.team.AllocLocal(ctx, serverTokens*cols*t.Size(), 0)
		err = errors.Join(err, errAlloc)
		return buffer.Tensor(t, serverTokens, cols)
	}
	s.choices, s.tokens, s.sums = tensor(plait.Int32, serverTopK), tensor(plait.Float32, hidden), tensor(plait.Float32, hidden)
	if err == nil {
		s.ex, err = moe.New(ctx, s.team, moe.Spec{
			Experts: serverExperts * s.team.Size(), TopK: serverTopK, Hidden: hidden, MaxTokens: serverTokens,
			Layout: moe.Padded, Results: plait.Float32, SMs: 2, Maskable: true,
		})
	}
	if err == nil {
		s.route, err = s.ex.Route(ctx, s.choices)
	}
	return s, err
}

func (s *server) choicesOf(rank, round int) []int32 {
	return moecheck.Uniform(rand.New(rand.NewPCG(uint64(rank), uint64(round))), serverTokens, serverExperts*s.team.Size(), serverTopK)
}

// row returns a token times a factor.
func (s *server) row(rank, round, token, factor int) []float32 {
	return slices.Repeat([]float32{float32(factor * (1 + token + 8*rank + 64*(round%1000)))}, s.tokens.Cols)
}

// receive completes a call, and returns the ranks that it went without.
func (s *server) receive(ctx context.Context, err error, split func()) ([]int, error) {
	if err == nil && split != nil {
		err = s.team.Sync(ctx)
		split()
		err = errors.Join(err, s.ex.Receive(ctx, s.route))
	}
	if err := unlessPartial(err); err != nil {
		return nil, err
	}
	if s.world.Device().GPU {
		err = s.team.Sync(ctx)
	}
	masked := s.ex.Masked()
	if errors.Is(err, plait.ErrPartial) != (masked != nil) || unlessPartial(err) != nil {
		return nil, errors.Join(fmt.Errorf("ranks %v are masked, and the error is", masked), err)
	}
	return masked, nil
}

// step runs and checks one layer, and calls between after its dispatch.
func (s *server) step(ctx context.Context, round int, between func()) error {
	rank := s.team.Rank()
	var tokens []float32
	for token := range serverTokens {
		tokens = append(tokens, s.row(rank, round, token, 1)...)
	}
	choices := s.choicesOf(rank, round)
	if err := errors.Join(s.team.Copy(ctx, s.choices.Memory, plait.HostMemory(choices)), s.team.Copy(ctx, s.tokens.Memory, plait.HostMemory(tokens))); err != nil {
		return err
	}
	dispatch, split := s.ex.Dispatch, s.betweenHalves
	if split != nil {
		dispatch = s.ex.SendDispatch
	}
	batch, err := dispatch(ctx, s.route, moe.Tokens{Rows: s.tokens})
	masked, err := s.receive(ctx, err, split)
	if err == nil {
		err = s.checkBatch(ctx, batch, round, masked)
	}
	if err != nil {
		return err
	}
	if between != nil {
		between()
	}
	combine := s.ex.Combine
	if split = s.betweenHalves; split != nil {
		combine = s.ex.SendCombine
	}
	if masked, err = s.receive(ctx, combine(ctx, s.route, moe.Results{Rows: batch.Rows}, moe.Sums{Rows: s.sums}), split); err != nil {
		return err
	}
	var want []float32
	for token := range serverTokens {
		kept := slices.DeleteFunc(choices[token*serverTopK:][:serverTopK], func(expert int32) bool { return slices.Contains(masked, int(expert)/serverExperts) })
		want = append(want, s.row(rank, round, token, len(kept))...)
	}
	if err := s.team.Copy(ctx, plait.HostMemory(tokens), s.sums.Memory); err != nil || slices.Equal(tokens, want) {
		return err
	}
	return fmt.Errorf("the sums of round %d without ranks %v are wrong", round, masked)
}

func (s *server) checkBatch(ctx context.Context, batch moe.Batch, round int, masked []int) error {
	rows, groups := make([]float32, batch.Rows.Len()/4), make([]int32, 2*serverExperts)
	if err := errors.Join(s.team.Copy(ctx, plait.HostMemory(rows), batch.Rows.Memory), s.team.Copy(ctx, plait.HostMemory(groups), s.route.Groups.Memory)); err != nil {
		return err
	}
	for local := range serverExperts {
		var want []float32
		for rank := range s.team.Size() {
			for i, expert := range s.choicesOf(rank, round) {
				if int(expert) == serverExperts*s.team.Rank()+local && !slices.Contains(masked, rank) {
					want = append(want, s.row(rank, round, i/serverTopK, 1)...)
				}
			}
		}
		if hidden := s.tokens.Cols; !slices.Equal(rows[int(groups[serverExperts+local])*hidden:][:int(groups[local])*hidden], want) {
			return fmt.Errorf("the rows of local expert %d in round %d without ranks %v are wrong", local, round, masked)
		}
	}
	return nil
}

// Rank 0 is a process, and gets a signal at any point of a step. The others have no wrong step, mask no other rank, and shrink.
func TestMaskSkipsAKilledOrStoppedProcess(t *testing.T) {
	t.Parallel()
	const ranks, hidden = 4, 8 << 10
	for _, islands := range []int{1, 2} {
		for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP} {
			if signal == syscall.SIGSTOP && islands == 1 {
				continue // slow, and much like a silent rank
			}
			t.Run(fmt.Sprint(islands, " islands ", signal), func(t *testing.T) {
				t.Parallel()
				config := plait.Config{Device: "host", Transport: "tcp", Islands: islands, Timeout: time.Minute}
				if signal == syscall.SIGSTOP {
					config.Timeout = 2 * time.Second
				}
				if fake.Inside(t) {
					ranktest.Device{Config: config}.RunRank(t, func(ctx context.Context, world *plait.World) error {
						s, err := newServer(ctx, world, hidden)
						for round := 0; err == nil; round++ {
							err = s.step(ctx, round, nil)
						}
						return err
					})
					return
				}
				config.ID, config.Ranks = plait.NewID(), ranks
				child := fake.Command(t, bootstrap.Job{ID: config.ID, Rank: 0, Ranks: ranks}.Environ())
				if err := child.Start(); err != nil {
					t.Fatal(err)
				}
				kill := sync.OnceFunc(func() { _, _ = child.Process.Kill(), child.Wait() })
				defer kill()
				strike := func() { time.AfterFunc(rand.N(5*time.Millisecond), func() { _ = child.Process.Signal(signal) }) }

				var survivors sync.WaitGroup
				var all crew
				var last atomic.Int64
				for rank := 1; rank < ranks; rank++ {
					survivors.Go(func() {
						config := config
						config.Rank = rank
						if err := outlive(t.Context(), config, hidden, &last, sync.OnceFunc(strike), func() { all.meet("done", ranks-1); kill() }); err != nil {
							t.Errorf("rank %d: %v", rank, err)
						}
					})
				}
				survivors.Wait()
			})
		}
	}
}

// outlive is a rank that strikes rank 0 after a step, serves on without it, calls done and shrinks.
func outlive(ctx context.Context, config plait.Config, hidden int, last *atomic.Int64, strike, done func()) error {
	done = sync.OnceFunc(done)
	defer done()
	world, err := plait.Join(ctx, config)
	if err != nil {
		return err
	}
	defer world.Close()
	s, err := newServer(ctx, world, hidden)
	// Ranks may mask it a step apart, so the first to do so sets the last round for all.
	for round := int64(0); err == nil && (last.Load() == 0 || round <= last.Load()); round++ {
		if err = s.step(ctx, int(round), nil); s.ex.Masked() != nil {
			last.CompareAndSwap(0, round+8)
		} else if config.Rank == 1 {
			strike()
		}
	}
	if err != nil {
		return err
	}
	done()
	next, err := world.Shrink(ctx)
	if err != nil {
		return err
	}
	if !slices.Equal(s.ex.Masked(), []int{0}) || !slices.Equal(next.FormerRanks(), []int{1, 2, 3}) {
		err = fmt.Errorf("masked ranks %v, and shrank to %v", s.ex.Masked(), next.FormerRanks())
	}
	return errors.Join(err, next.Team().Barrier(ctx), next.Close())
}
