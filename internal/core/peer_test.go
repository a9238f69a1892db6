package core

import (
	"encoding/json"
	"errors"
	"log/slog"
	"testing"
	"time"

	"github.com/plait-comm/plait/internal/bootstrap"
	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/device/host"
	"github.com/plait-comm/plait/internal/fault"
	"github.com/plait-comm/plait/internal/settings"
	"github.com/plait-comm/plait/internal/topo"
)

// FuzzPeer takes the same bytes as a request from another island, and as what a rank says of itself and of its NICs.
func FuzzPeer(f *testing.F) {
	w, err := Join(f.Context(), Options{
		Job: bootstrap.Job{ID: bootstrap.NewID(), Ranks: 1}, Timeout: time.Minute, Log: slog.New(slog.DiscardHandler),
		Open: func(int) (device.Device, error) { return host.Open() },
	})
	if err != nil {
		f.Fatal(err)
	}
	f.Cleanup(func() { _ = w.Close() })
	own := topo.Endpoint{Island: -1, NICs: []string{"mlx5_0"}, RDMA: topo.Yes.Because("it is up")}
	for _, note := range []any{progress{Op: "allocate", Gathers: 99}, w.members[0], own} {
		seed, _ := json.Marshal(note)
		f.Add(seed)
	}
	for tag := range byte(askState + 1) {
		f.Add(append([]byte{tag}, make([]byte, 8)...))
		f.Add([]byte{tag, 11: 0x20, 16: 0})
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		_, _ = (*listener)(w).Serve(1, data, -1)
		if w.Err() != nil || !w.heap.Load().Backs(0, device.Granule) {
			t.Fatalf("the request took the heap away, or failed the world: %v", w.Err())
		}
		var peer member
		if json.Unmarshal(data, &peer) == nil {
			crowd, limit, err := w.survey([]member{w.members[0], peer})
			if err == nil && (crowd < 1 || limit < w.members[0].HeapLimit || w.team.defaultChannels < 1) || err != nil && !errors.As(err, new(*fault.Error)) {
				t.Errorf("%+v gives %d ranks in a process, a limit of %d, %d channels and %v", peer, crowd, limit, w.team.defaultChannels, err)
			}
		}
		var theirs topo.Endpoint
		if json.Unmarshal(data, &theirs) == nil {
			if _, err := topo.Choose(own, theirs, topo.GPUMemory, settings.Paths{Transport: settings.Auto, Direct: settings.Try}); err != nil && !errors.Is(err, fault.ErrUnavailable) {
				t.Errorf("%+v gives %v", theirs, err)
			}
		}
	})
}

// FuzzIslands takes what six ranks on three hosts say of their NVLink domains and of each other's memory.
func FuzzIslands(f *testing.F) {
	f.Add([]byte(`[]`), []byte(`[]`), false)
	f.Add([]byte(`[{},{},{},{"Lack":{"Detail":"no"}}]`), []byte(`[{"4":{}},{"-1":{},"99":null}]`), false)
	f.Add([]byte(`[{},{},{},{},{"Domain":{"Clique":1}},{"Domain":{"Clique":1}}]`), []byte(`[{},{},{},{"0":{"Remedy":"x"}}]`), true)
	f.Fuzz(func(t *testing.T, standings, refusals []byte, cut bool) {
		var said struct {
			standings [6]standing
			refusals  [6]map[int]*lack
		}
		if json.Unmarshal(standings, &said.standings) != nil || json.Unmarshal(refusals, &said.refusals) != nil {
			return
		}
		l := layout{hosts: []int{0, 0, 2, 2, 4, 4}, members: make([]member, 6), standings: said.standings[:], refusals: said.refusals[:]}
		if cut {
			l.cuts = 1
		}
		l.group()
		for rank, island := range l.islands {
			if mates := ranksIn(l.islands, island); mates[0] != island || l.spansHosts(mates) && l.divide(mates) != nil {
				t.Errorf("the islands are %v, and rank %d's cannot share memory", l.islands, rank)
			}
			for other := range rank {
				if why := l.apart([]int{other, rank}); (why == nil) != (l.islands[other] == island) {
					t.Errorf("the islands are %v, and ranks %d and %d are kept apart by %v", l.islands, other, rank, why)
				}
			}
		}
	})
}
