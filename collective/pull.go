package collective

import (
	"bytes"
	"context"
	"crypto/rand"
	"os"
	"runtime"
	"slices"
	"time"
	"unsafe"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/core"
	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/device/host"
)

// tryPulling decides how ordinary host memory moves: read from its process in one copy,
// or staged in two. Which is faster depends on the kernel and the processor.
func (g *Group) tryPulling(ctx context.Context, op string) error {
	if g.team.OnGPU() || g.team.Size() == 1 || g.bridge != nil {
		return nil
	}
	processes, err := g.readableProcesses(ctx, op)
	if processes == nil {
		return err
	}
	return g.pullIfFaster(ctx, op, processes)
}

// pullIfFaster times an all-gather both ways.
func (g *Group) pullIfFaster(ctx context.Context, op string, processes *int32) error {
	const trialBytes, rounds = 2 << 20, 3
	rows := make([]int, g.team.Size()) // only so many ranks send that their shards are long enough to pull
	copy(rows, ShardRows(trialBytes, min(len(rows), trialBytes/host.LeastPull)))
	own := rows[g.team.Rank()]
	src := plait.HostMemory(bytes.Repeat([]byte{1}, own)).Tensor(plait.Bytes, own, 1)
	dst := plait.HostMemory(make([]byte, trialBytes)).Tensor(plait.Bytes, trialBytes, 1)
	gather := call{op: device.OpAllGather, dst: &dst, src: &src, receives: rows}
	if err := g.cut(&gather); err != nil {
		return err
	}
	ways, best := [2]*int32{nil, processes}, [2]time.Duration{time.Hour, time.Hour}
	for round := range 2 * rounds {
		g.processes = ways[round%2]
		start := time.Now()
		if err := g.run(ctx, &gather); err != nil {
			return err
		}
		best[round%2] = min(best[round%2], time.Since(start))
	}
	// Pulling must win clearly and everywhere, since a trial is noisy.
	wins, err := core.Gather(ctx, g.team, op, best[1] < best[0]*4/5)
	if slices.Contains(wins, false) {
		g.processes = nil
	}
	return err
}

// readableProcesses returns the ranks' process IDs if each rank can read from all. An
// ID may mean another process in another namespace, so each must show a secret.
func (g *Group) readableProcesses(ctx context.Context, op string) (*int32, error) {
	type proof struct {
		Namespace string
		Process   int32
		Address   uintptr
		Secret    [16]byte
	}
	own := &proof{Process: int32(os.Getpid())}
	rand.Read(own.Secret[:])
	own.Namespace, _ = os.Readlink("/proc/self/ns/pid") // without it, the secret alone tells
	var pin runtime.Pinner
	pin.Pin(own)
	defer pin.Unpin()
	own.Address = uintptr(unsafe.Pointer(&own.Secret[0]))
	proofs, err := core.Gather(ctx, g.team, op, *own)
	if err != nil {
		return nil, err
	}
	var processes []int32
	for _, p := range proofs {
		var seen [len(own.Secret)]byte
		if p.Namespace != own.Namespace || host.ReadProcess(int(p.Process), seen[:], p.Address) != nil || seen != p.Secret {
			break
		}
		processes = append(processes, p.Process)
	}
	readable, err := core.Gather(ctx, g.team, op, len(processes) == len(proofs))
	if err != nil || slices.Contains(readable, false) {
		return nil, err
	}
	return &processes[0], nil
}
