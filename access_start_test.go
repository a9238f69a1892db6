package plait_test

import (
	"bytes"
	"slices"
	"testing"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/ranktest"
	"github.com/plait-comm/plait/moe"
)

// There are more puts than a wire's queue holds, and their source is spoilt as soon as it may be.
func TestStartedPutsEndByQuiet(t *testing.T) {
	bothWays(t, 3, func(s *script) {
		sizes := append(slices.Repeat([]int{1, 0, 333}, 150), 64<<10, 1<<20+5)
		const total = 150*334 + 64<<10 + 1<<20 + 5
		remote, local := s.alloc(total), s.alloc(total)
		s.write(local.Memory, noise(total, s.Rank()))
		at := 0
		for _, size := range sizes {
			s.do(s.StartPut(s.ctx, s.next(), remote.At(at), local.Slice(at, at+size)))
			at += size
		}
		s.do(s.Quiet(s.ctx))
		s.write(local.Memory, make([]byte, total))
		s.meet()
		s.expect(bytes.Equal(s.read(remote.Memory), noise(total, s.previous())), "the bytes differ")
	})
}

// Rank 1 watches the puts' own words, which shows when they leave.
func TestStartedPutsLeaveBeforeQuiet(t *testing.T) {
	ranktest.OnWires(t, func(t *testing.T, d ranktest.Device) {
		d.Run(t, 2, scripted(func(s *script) {
			const first, byWait, byMaskedCall, byClose, answer, count = 0, 8, 16, 24, 32, 40
			words, one := s.alloc(48), s.alloc(8)
			other, errSplit := s.Split(s.ctx, 0, 0)
			ex, err := moe.New(s.ctx, s.Team, moe.Spec{Experts: 2, TopK: 1, Hidden: 8, MaxTokens: 1, Layout: moe.Padded, Results: plait.Float32, Maskable: true})
			s.do(errSplit, err)
			s.write(words.Memory, make([]byte, 48))
			s.write(one.Memory, []byte{0: 1, 7: 0})
			s.meet()
			// pass has rank 0 start a put, and rank 1 wait for it once both have made a call.
			pass := func(word int, call func()) {
				if s.Rank() == 0 {
					s.do(s.StartPut(s.ctx, 1, words.At(word), one.Memory))
				}
				if call(); s.Rank() == 1 {
					s.do(s.QueueWaitUntil(s.ctx, plait.AnyRank, words.At(word), plait.Equal(1)))
				}
			}

			s.do(s.QueueAtomic(s.ctx, s.next(), words.At(count), plait.Add(1), plait.Memory{}))
			pass(first, func() {})
			s.do(other.Barrier(s.ctx))

			if pass(byWait, func() {}); s.Rank() == 0 {
				s.do(s.QueueWaitUntil(s.ctx, 1, words.At(answer), plait.Equal(1)))
			} else {
				s.do(s.Put(s.ctx, 0, words.At(answer), one.Memory))
			}

			pass(byMaskedCall, func() {
				route, err := ex.Route(s.ctx, plait.HostMemory([]int32{0}).Tensor(plait.Int32, 1, 1))
				s.do(err)
				batch, err := ex.Dispatch(s.ctx, route, moe.Tokens{Rows: plait.HostMemory(make([]float32, 8)).Tensor(plait.Float32, 1, 8)})
				s.do(err)
				batch.Release()
				route.Release()
			})
			s.do(other.Barrier(s.ctx))

			pass(byClose, func() {
				if s.Rank() == 0 {
					s.do(s.world.Close())
				}
			})
		}))
	})
}
