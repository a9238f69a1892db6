package plait_test

import (
	"context"
	"testing"

	"github.com/ebitengine/purego"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/ranktest"
)

var munmapAtStart = munmapCode()

func munmapCode() [16]byte {
	entry, err := purego.Dlsym(purego.RTLD_DEFAULT, "munmap")
	if err != nil {
		panic(err)
	}
	return *(*[16]byte)(device.Pointer(entry))
}

// libfabric's cache of registrations would rewrite it, and crash any thread that is inside it then.
func TestNoWireRewritesMunmap(t *testing.T) {
	ranktest.OnWires(t, func(t *testing.T, d ranktest.Device) {
		d.Run(t, 2, func(ctx context.Context, world *plait.World) error {
			err := world.Team().Barrier(ctx)
			if now := munmapCode(); now != munmapAtStart {
				t.Errorf("munmap begins with %x, and began with %x", now, munmapAtStart)
			}
			return err
		})
	})
}
