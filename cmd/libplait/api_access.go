package main

// #include "api.h"
import "C"

import (
	"context"
	"unsafe"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/fault"
)

// This does not compile unless the two sides agree.
const _ = -uint(C.PLAIT_ANY_RANK - plait.AnyRank)

func place(p C.plait_place) plait.Place {
	return find[*symmetric]("buffer", p.buffer.id).At(int(p.offset))
}

func update(u C.plait_update) plait.Update {
	value := uint64(u.value)
	return pick("the update's kind", int(u.kind), plait.Fetch(), plait.Set(value), plait.Add(int64(value)),
		plait.And(value), plait.Or(value), plait.Xor(value), plait.CompareSwap(uint64(u.expected), value))
}

// pick returns the meaning of an enumerator, or panics with an error for report.
func pick[T any](name string, value int, meanings ...T) T {
	if value < 0 || value >= len(meanings) {
		panic(fault.New("call", plait.ErrInvalid, "%s is %d, and must be from 0 to %d", name, value, len(meanings)-1))
	}
	return meanings[value]
}

// onTeam is an exported function that makes one call on a stream.
func onTeam(handle C.plait_team, stream C.uintptr_t, f func(context.Context, *team) error) C.plait_status {
	return report(func() error {
		t := findTeam(handle)
		return t.queue(stream, func(ctx context.Context) error { return f(ctx, t) })
	})
}

//export plaitPut
func plaitPut(handle C.plait_team, to C.int64_t, dst C.plait_place, src unsafe.Pointer, size C.size_t, stream C.uintptr_t) C.plait_status {
	return onTeam(handle, stream, func(ctx context.Context, t *team) error {
		return t.QueuePut(ctx, int(to), place(dst), t.memory(src, size))
	})
}

//export plaitStartPut
func plaitStartPut(handle C.plait_team, to C.int64_t, dst C.plait_place, src unsafe.Pointer, size C.size_t, stream C.uintptr_t) C.plait_status {
	return onTeam(handle, stream, func(ctx context.Context, t *team) error {
		return t.StartPut(ctx, int(to), place(dst), t.memory(src, size))
	})
}

//export plaitPutSignal
func plaitPutSignal(handle C.plait_team, to C.int64_t, dst C.plait_place, src unsafe.Pointer, size C.size_t, word C.plait_place, u C.plait_update, stream C.uintptr_t) C.plait_status {
	return onTeam(handle, stream, func(ctx context.Context, t *team) error {
		return t.QueuePutSignal(ctx, int(to), place(dst), t.memory(src, size), place(word), update(u))
	})
}

//export plaitGet
func plaitGet(handle C.plait_team, from C.int64_t, src C.plait_place, dst unsafe.Pointer, size C.size_t, stream C.uintptr_t) C.plait_status {
	return onTeam(handle, stream, func(ctx context.Context, t *team) error {
		return t.QueueGet(ctx, int(from), place(src), t.memory(dst, size))
	})
}

//export plaitAtomic
func plaitAtomic(handle C.plait_team, on C.int64_t, word C.plait_place, u C.plait_update, old *C.uint64_t, stream C.uintptr_t) C.plait_status {
	return onTeam(handle, stream, func(ctx context.Context, t *team) error {
		var fetched plait.Memory
		if old != nil {
			fetched = t.memory(unsafe.Pointer(old), C.sizeof_uint64_t)
		}
		return t.QueueAtomic(ctx, int(on), place(word), update(u), fetched)
	})
}

//export plaitWaitUntil
func plaitWaitUntil(handle C.plait_team, from C.int64_t, word C.plait_place, comparison C.plait_comparison, value C.uint64_t, stream C.uintptr_t) C.plait_status {
	return onTeam(handle, stream, func(ctx context.Context, t *team) error {
		condition := pick("the comparison", int(comparison), plait.Equal, plait.NotEqual, plait.Above, plait.AtLeast, plait.Below, plait.AtMost)
		return t.QueueWaitUntil(ctx, int(from), place(word), condition(uint64(value)))
	})
}

//export plaitFence
func plaitFence(handle C.plait_team, stream C.uintptr_t) C.plait_status {
	return onTeam(handle, stream, func(ctx context.Context, t *team) error { return t.Fence(ctx) })
}

//export plaitKernelHandle
func plaitKernelHandle(handle C.plait_team, buffers *C.plait_buffer, count C.int, made unsafe.Pointer) C.plait_status {
	return report(func() (err error) {
		var reached []plait.Buffer
		if count < 0 {
			return fault.New("make a handle", plait.ErrInvalid, "there are %d buffers", count)
		}
		if count > 0 {
			for _, b := range unsafe.Slice(need("buffers", buffers), count) {
				reached = append(reached, find[*symmetric]("buffer", b.id).Buffer)
			}
		}
		*need("handle", (*plait.Handle)(made)), err = findTeam(handle).Handle(reached...)
		return err
	})
}
