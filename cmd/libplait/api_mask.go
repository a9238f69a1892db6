package main

// #include "api.h"
import "C"

import (
	"context"
	"slices"
	"unsafe"
)

//export plaitMask
func plaitMask(handle C.plait_exchange, rank C.int64_t) C.plait_status {
	return report(func() error { return find[*exchange]("exchange", handle.id).Mask(int(rank)) })
}

//export plaitUnmask
func plaitUnmask(handle C.plait_exchange, rank C.int64_t) C.plait_status {
	return report(func() error {
		e := find[*exchange]("exchange", handle.id)
		return e.team.call(func(ctx context.Context) error { return e.Unmask(ctx, int(rank)) })
	})
}

//export plaitMasked
func plaitMasked(handle C.plait_exchange, flags *C.bool) C.plait_status {
	return report(func() error {
		e := find[*exchange]("exchange", handle.id)
		out, masked := unsafe.Slice(need("masked", flags), e.team.Size()), e.Masked()
		for rank := range out {
			out[rank] = C.bool(slices.Contains(masked, rank))
		}
		return nil
	})
}

//export plaitCopyMask
func plaitCopyMask(handle C.plait_exchange, to *C.plait_tensor, stream C.uintptr_t) C.plait_status {
	return report(func() error {
		e := find[*exchange]("exchange", handle.id)
		return e.team.queue(stream, func(ctx context.Context) error { return e.CopyMask(ctx, e.team.tensor(to)) })
	})
}
