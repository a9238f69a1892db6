package plait_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/doctor"
	"github.com/plait-comm/plait/internal/probe"
	"github.com/plait-comm/plait/internal/ranktest"
	"github.com/plait-comm/plait/internal/settings"
	"github.com/plait-comm/plait/internal/sys/libcuda/fake"
)

func TestAJobTakesThePathThatTheDoctorNames(t *testing.T) {
	ranktest.OnDevices(t, func(t *testing.T, d ranktest.Device) {
		machine := probe.Survey(t.Context(), probe.Files(), "")
		if !d.GPU {
			machine.GPUs = nil
		}
		verdict := fmt.Sprint(doctor.Examine(machine, settings.Paths{Transport: settings.Auto, Direct: settings.Try}).Verdict())
		d.Config.Islands = 2
		d.Run(t, 3, func(_ context.Context, world *plait.World) error {
			for peer := range 3 {
				path, err := world.Path(peer)
				near := (peer == 2) == (world.Team().Rank() == 2)
				if err != nil || near != (path.Kind == "mapped memory") || !near && !strings.Contains(verdict, path.Kind) || path.Reason == "" {
					t.Errorf("rank %d got %v and %v for rank %d, and the doctor says %s", world.Team().Rank(), path, err, peer, verdict)
				}
			}
			_, err := world.Path(3)
			ranktest.Want(t, err, plait.ErrInvalid, "no rank 3")
			return nil
		})
	})
}

func TestGPUDirectThatIsDemandedFailsAtTheStart(t *testing.T) {
	ranktest.OnDevices(t, func(t *testing.T, d ranktest.Device) {
		missing := "works in host memory"
		if d.GPU {
			missing = "PLAIT_TRANSPORT is tcp"
		}
		d.Config.GPUDirectRDMA, d.Config.Transport = "ON", "tcp"
		err := plait.Run(t.Context(), 2, d.Config, func(context.Context, *plait.World) error { return nil })
		ranktest.Want(t, err, plait.ErrUnavailable, "for rank 0 on", "PLAIT_GPU_DIRECT_RDMA is yes", missing)
	})
}

func TestRanksMustAgreeOnTheTransport(t *testing.T) {
	id := plait.NewID()
	var all sync.WaitGroup
	for rank, transport := range []string{"tcp", "fabric"} {
		all.Go(func() {
			_, err := plait.Join(t.Context(), plait.Config{ID: id, Rank: rank, Ranks: 2, Device: "host", Islands: 2, Transport: transport})
			ranktest.Want(t, err, plait.ErrMismatch, "tcp and try on rank 0, but fabric and try on rank 1")
		})
	}
	all.Wait()
}

func TestAJobLogsItsPathsAndMisspeltSettings(t *testing.T) {
	t.Setenv("PLAIT_TRANSPROT", "tcp")
	var log bytes.Buffer
	d := onHost
	d.Config.Islands, d.Config.Transport, d.Config.Log = 2, "tcp", slog.New(slog.NewTextHandler(&log, nil))
	d.Run(t, 4, func(context.Context, *plait.World) error { return nil })
	for _, want := range []string{
		`rank=0 to="rank 1" by="mapped memory (they are in one island)"`, `rank=0 to="ranks 2, 3" by="TCP (PLAIT_TRANSPORT is tcp)"`, "did you mean PLAIT_TRANSPORT?",
	} {
		if strings.Count(log.String(), want) != 1 {
			t.Errorf("want %s once in:\n%s", want, &log)
		}
	}
}

// A heap that is trimmed and grows again has new memory at the old offsets, and a large put
// spans several segments.
func TestPutsFollowAHeapThatChanges(t *testing.T) {
	ranktest.OnWires(t, func(t *testing.T, d ranktest.Device) {
		d.Config.HeapLimit = 64 << 20
		d.Run(t, 2, scripted(func(s *script) {
			const size = 9<<20 + 5
			for round := range 2 {
				b, got := s.alloc(size), make([]byte, size)
				s.do(s.Put(s.ctx, s.next(), b.At(0), plait.HostMemory(noise(size, round, s.Rank()))), s.Barrier(s.ctx), s.Get(s.ctx, s.next(), b.At(0), plait.HostMemory(got)))
				s.expect(bytes.Equal(s.read(b.Memory), noise(size, round, s.next())) && bytes.Equal(got, noise(size, round, s.Rank())), "round %d has wrong bytes", round)
				s.do(b.Free(s.ctx), s.Trim(s.ctx))
			}
			path, err := s.world.Path(s.next())
			s.expect(err == nil && slices.Max(path.Bytes) >= size, "the path is %+v", path)
		}))
	})
}

// Rank 0 writes to rank 1 again and again, and tells only rank 2, which then reads there.
func TestAnUpdateFollowsWritesToOtherRanks(t *testing.T) {
	ranktest.OnWires(t, func(t *testing.T, d ranktest.Device) {
		d.Config.Islands = 3
		d.Run(t, 3, scripted(func(s *script) {
			const size = 3000
			data, word, got := s.alloc(size), s.alloc(8), make([]byte, size)
			for round := 1; round <= 20 && s.Rank() != 1; round++ {
				if s.Rank() == 0 {
					s.do(s.QueuePut(s.ctx, 1, data.At(0), plait.HostMemory(noise(size, -round))), s.QueuePut(s.ctx, 1, data.At(0), plait.HostMemory(noise(size, round))),
						s.QueueAtomic(s.ctx, 2, word.At(0), plait.Add(1), plait.Memory{}), s.QueueWaitUntil(s.ctx, 2, word.At(0), plait.AtLeast(uint64(round))))
					continue
				}
				s.do(s.QueueWaitUntil(s.ctx, 0, word.At(0), plait.AtLeast(uint64(round))), s.Get(s.ctx, 1, data.At(0), plait.HostMemory(got)))
				s.expect(bytes.Equal(got, noise(size, round)), "round %d has old bytes", round)
				s.do(s.QueueAtomic(s.ctx, 0, word.At(0), plait.Add(1), plait.Memory{}))
			}
			s.do(s.Barrier(s.ctx))
		}))
	})
}

func TestOnlyReadsNeedAPeerThatHasLeft(t *testing.T) {
	ranktest.OnWires(t, func(t *testing.T, d ranktest.Device) {
		left := make(chan struct{})
		d.Run(t, 2, scripted(func(s *script) {
			b, one := s.alloc(8), plait.HostMemory([]uint64{1})
			if s.do(s.Put(s.ctx, s.next(), b.At(0), one), s.Barrier(s.ctx)); s.Rank() == 1 {
				defer close(left)
				s.do(s.world.Close())
				return
			}
			<-left
			s.do(s.Put(s.ctx, 1, b.At(0), one))
			got := []uint64{0}
			ranktest.Want(t, s.Get(s.ctx, 1, b.At(0), plait.HostMemory(got)), plait.ErrPeerLost, "rank 1 closed its world")
			got[0] = 7
			_ = s.Sync(s.ctx)
			s.do(s.world.Close())
			s.expect(got[0] == 7, "a get that had failed wrote %d", got[0])
		}))
	})
}

// Rank 3 has never been connected to rank 1, which so cannot tell its leaving from a firewall.
func TestAPutToARankThatRefusesTheFirstConnectionFails(t *testing.T) {
	d, left := onHost, make(chan struct{})
	d.Config.Transport = "tcp"
	d.RunHosts(t, ranktest.Islands(1, 1, 1, 1, 1), scripted(func(s *script) {
		b := s.alloc(8)
		switch s.Rank() {
		case 3:
			s.do(s.world.Close())
			close(left)
		case 1:
			<-left
			ranktest.Want(t, s.Put(s.ctx, 3, b.At(0), b.Memory), plait.ErrPeerLost, "rank 3 has closed its world, or its host refuses")
		default:
			<-left
		}
	}))
}

func TestPutsLandBeforeAShareAndGetsOweNothing(t *testing.T) {
	ranktest.OnWires(t, func(t *testing.T, d ranktest.Device) {
		var read sync.WaitGroup
		read.Add(2)
		d.Run(t, 2, scripted(func(s *script) {
			b, seen := s.alloc(16), []uint64{0}
			for round := range uint64(20) {
				s.do(s.QueuePut(s.ctx, s.next(), b.At(int(round%2*8)), plait.HostMemory([]uint64{round + 1})))
				_, err := s.Share(s.ctx, nil)
				s.expect(err == nil && plait.Elements[uint64](b.Memory)[round%2] == round+1, "round %d has not landed: %v", round, err)
			}
			s.do(s.Barrier(s.ctx), s.Get(s.ctx, s.next(), b.At(0), plait.HostMemory(seen)))
			read.Done()
			read.Wait()
			s.world.Abort(nil)
			s.do(s.Copy(s.ctx, plait.HostMemory(seen), b.Slice(0, 8)))
		}))
	})
}

// The peer is a process, which dies or stops while a put of more than any queue holds is under way.
func TestAPutToALostRankEnds(t *testing.T) {
	ranktest.OnWires(t, func(t *testing.T, d ranktest.Device) {
		for signal, kind := range map[syscall.Signal]error{syscall.SIGKILL: plait.ErrPeerLost, syscall.SIGSTOP: plait.ErrTimeout} {
			t.Run(signal.String(), func(t *testing.T) {
				if d.Wire == ranktest.Shuffled || d.Emulated {
					t.Skip("the wire has no process to lose, or a NIC that goes on without it")
				}
				d := d
				var child *exec.Cmd
				work := scripted(func(s *script) {
					b := s.alloc(16 << 20)
					starts := signal == syscall.SIGSTOP && !d.GPU
					if starts && s.Rank() == 0 { // gets the links and the keys
						s.do(s.Put(s.ctx, 1, b.At(0), b.Memory))
					}
					s.do(s.Barrier(s.ctx), s.Put(s.ctx, s.next(), b.At(0), b.Slice(8, 16)), s.Barrier(s.ctx))
					if s.Rank() == 1 {
						time.Sleep(time.Minute)
					}
					s.do(child.Process.Signal(signal))
					if starts { // one that waited for its source would time out
						s.do(s.StartPut(s.ctx, 1, b.At(0), b.Memory))
					}
					var err error
					for err == nil {
						err = s.Put(s.ctx, 1, b.At(0), b.Memory)
					}
					ranktest.Want(t, err, kind, "rank 1")
					s.do(s.world.Close())
				})
				if fake.Inside(t) {
					d.RunRank(t, work)
					return
				}
				d.Config.ID, d.Config.Ranks, d.Config.Timeout = plait.NewID(), 2, 3*time.Second
				child = fake.Command(t, childEnviron(d.Config.ID, 1, 2))
				if t.Parallel(); child.Start() != nil {
					t.Fatal("cannot start the peer")
				}
				defer func() { _, _ = child.Process.Kill(), child.Wait() }()
				world, err := plait.Join(t.Context(), d.Config)
				if err == nil {
					err = work(t.Context(), world)
				}
				if err != nil {
					t.Error(err)
				}
			})
		}
	})
}

func TestATimeoutNamesTheLateRankOfAnotherIsland(t *testing.T) {
	d := onHost
	d.Config.Islands, d.Config.Transport, d.Config.Timeout = 2, "tcp", 6*time.Second
	t.Parallel()
	errs := d.Errors(t, 4, func(ctx context.Context, world *plait.World) error {
		if err := world.Team().Barrier(ctx); err != nil || world.Team().Rank() == 3 {
			return err
		}
		return world.Team().Barrier(ctx)
	})
	for _, err := range errs[:3] {
		if e, ok := errors.AsType[*plait.Error](err); !ok || !errors.Is(e, plait.ErrTimeout) || !slices.Equal(e.Ranks, []int{3}) {
			t.Errorf("got %v", err)
		}
	}
}
