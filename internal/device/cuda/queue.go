package cuda

import (
	"errors"
	"unsafe"

	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/fault"
	"github.com/plait-comm/plait/internal/sys/libcuda"
)

const perThreadStream libcuda.Stream = 2

type queue struct {
	*gpu
	status       *device.Status // pinned
	ownsStatus   bool
	own, current libcuda.Stream
	handover     libcuda.Event
	// beforeCapture stands for the work that was queued when a capturing stream took
	// over. If owed is set, the next work that is not captured must wait for it.
	beforeCapture libcuda.Event
	owed          bool
	side          *side // or nil
	spanArgs      spanArgs
	maskedArgs    maskedArgs
	folding       device.GPUFold
}

func (g *gpu) NewQueue() (device.Queue, error) {
	pinned, err := g.ctx.AllocPinned(int(unsafe.Sizeof(device.Status{})))
	if err != nil {
		return nil, classify(err)
	}
	return g.newQueue((*device.Status)(pinned), true)
}

func (g *gpu) newQueue(status *device.Status, ownsStatus bool) (device.Queue, error) {
	stream, errStream := g.ctx.NewStream()
	event, errEvent := g.ctx.NewEvent()
	before, errBefore := g.ctx.NewEvent()
	q := &queue{gpu: g, status: status, ownsStatus: ownsStatus, own: stream, current: stream, handover: event, beforeCapture: before}
	if err := errors.Join(errStream, errEvent, errBefore); err != nil {
		return nil, errors.Join(classify(err), q.Close())
	}
	*status = device.Status{}
	return q, nil
}

func (q *queue) Status() *device.Status { return q.status }

func (q *queue) Copy(dst, src unsafe.Pointer, size int) error {
	if err := q.catchUp(); err != nil {
		return err
	}
	return q.ctx.Copy(dst, src, size, q.current)
}

func (q *queue) Zero(at unsafe.Pointer, size int) error {
	if err := q.catchUp(); err != nil {
		return err
	}
	return q.ctx.Zero(uintptr(at), size, q.current)
}

func (q *queue) Idle() (bool, error) {
	if err := q.gather(); err != nil {
		return false, err
	}
	return q.ctx.StreamDone(q.current)
}

func (g *gpu) StreamDone(stream uintptr) (bool, error) {
	return g.ctx.StreamDone(libcuda.Stream(stream))
}

func (q *queue) Capturing() (bool, error) {
	_, capturing, err := q.ctx.CaptureID(q.current)
	return capturing, err
}

func (q *queue) Stream() uintptr { return uintptr(q.current) }

func (q *queue) SetStream(handle uintptr) error {
	stream := libcuda.Stream(handle)
	if stream == q.current {
		return nil
	}
	if stream == perThreadStream {
		return fault.New("set stream", fault.ErrInvalid, "cudaStreamPerThread is another stream on each thread, and goroutines change threads").
			Advise("create a stream")
	}
	if err := q.handOver(stream); err != nil {
		return err
	}
	q.current = stream
	return nil
}

// handOver orders a stream after the current one. Nothing can be ordered across
// the edge of a capture: whoever launches the graph decides when it runs.
func (q *queue) handOver(stream libcuda.Stream) error {
	oldID, oldCapturing, errOld := q.ctx.CaptureID(q.current)
	newID, newCapturing, errNew := q.ctx.CaptureID(stream)
	switch err := errors.Join(errOld, errNew, q.catchUp()); {
	case err != nil || oldCapturing && (!newCapturing || oldID != newID):
		return err
	case newCapturing && !oldCapturing:
		q.owed = true
		return q.ctx.Record(q.beforeCapture, q.current)
	}
	return q.order(q.current, q.handover, stream)
}

// order has the later work of one stream wait for the work so far of another.
func (g *gpu) order(first libcuda.Stream, event libcuda.Event, then libcuda.Stream) error {
	if err := g.ctx.Record(event, first); err != nil {
		return err
	}
	return g.ctx.WaitEvent(then, event)
}

// catchUp orders the current stream after the work before a capture, once that is over.
func (q *queue) catchUp() error {
	if !q.owed {
		return nil
	}
	if capturing, err := q.Capturing(); capturing || err != nil {
		return err
	}
	q.owed = false
	return q.ctx.WaitEvent(q.current, q.beforeCapture)
}

// gather orders the current stream after all of the queue's work.
func (q *queue) gather() error {
	if err := q.catchUp(); err != nil {
		return err
	}
	return q.side.Join()
}

func (q *queue) Close() error {
	err := q.destroy(q.own, q.handover, q.beforeCapture)
	if s := q.side; s != nil {
		err = errors.Join(err, q.destroy(s.stream, s.forked, s.joined))
	}
	if q.ownsStatus {
		err = errors.Join(err, q.ctx.FreePinned(unsafe.Pointer(q.status)))
	}
	return err
}

// destroy skips what was never made.
func (g *gpu) destroy(stream libcuda.Stream, events ...libcuda.Event) (err error) {
	for _, event := range events {
		if event != 0 {
			err = errors.Join(err, g.ctx.DestroyEvent(event))
		}
	}
	if stream != 0 {
		err = errors.Join(err, g.ctx.DestroyStream(stream))
	}
	return err
}
