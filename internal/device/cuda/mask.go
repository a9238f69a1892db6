package cuda

import (
	_ "embed"
	"sync"

	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/sys/libcuda"
)

var (
	//go:embed ptx/mask_sm_80.ptx
	mask80 string
	//go:embed ptx/mask_sm_90.ptx
	mask90 string
)

type maskKernels struct {
	mu                      sync.Mutex // any team may be the first to need them
	loaded                  bool
	dispatch, combine, copy libcuda.Function
}

var _ device.Masker = (*gpu)(nil)

func (g *gpu) LoadMaskKernels() error {
	k := &g.masks
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.loaded {
		return nil
	}
	err := g.load(mask80, mask90, map[string]*libcuda.Function{
		"plait_masked_dispatch": &k.dispatch, "plait_masked_combine": &k.combine, "plait_copy_mask": &k.copy,
	})
	k.loaded = err == nil
	return classify(err)
}

// maskedArgs is kept by a queue, so that calls allocate nothing.
type maskedArgs struct {
	dispatch device.MaskedDispatch
	combine  device.MaskedCombine
}

func (q *queue) maskedLane(k *device.MaskedLane) error {
	blocks := int(k.Header().Channels)
	if call, dispatches := k.Kernel.(*device.FixedDispatch); dispatches {
		args := &q.maskedArgs.dispatch
		args.FixedDispatch, args.Mirrors, args.Mask = *call, *k.Mirrors, *k.Mask
		q.dealDispatch(&args.FixedDispatch, true)
		return q.launch(q.masks.dispatch, blocks, device.BlockThreads, args)
	}
	args := &q.maskedArgs.combine
	args.FixedCombine, args.Mirrors, args.Mask = *k.Kernel.(*device.FixedCombine), *k.Mirrors, *k.Mask
	if q.dealCombine(&args.FixedCombine); args.Mirrors.Reach.Far.Gate != nil {
		args.Deal.Send = cut(args.Message.Call.RowBytes, args.Message.Call.RowBytes) // a record for each row
	}
	return q.launch(q.masks.combine, blocks, device.BlockThreads, args)
}
