package collective

import (
	"math"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/device"
)

// recent has the kernels of the last small calls on the host. A call of the same form as one
// of those needs no checks and no cuts, which take a third of its fixed cost.
type recent struct {
	forms   [4]form
	kernels [4]device.SmallCollective
	oldest  int
}

// A form is all that the checks and the cuts of a plain call rest on.
type form struct {
	op        device.Op
	reduction Reduction
	root      int
	dst, src  shape
	offset    int64
}

type shape struct {
	rows, cols, bytes int
	dtype             plait.DType
}

func shapeOf(t *plait.Tensor) shape { return shape{t.Rows, t.Cols, t.Len(), t.Type} }

// plain reports whether a call has no counts, and host memory that suits any type.
func (c *call) plain() bool {
	const widest = 8
	dst, src := uintptr(c.dst.Pointer()), uintptr(c.src.Pointer())
	return c.sends == nil && c.receives == nil && !c.beside &&
		!c.dst.OnGPU() && !c.src.OnGPU() && (dst|src)%widest == 0
}

// offset returns where dst lies in src. It is the same for all memory that lies apart.
func (c *call) offset() int64 {
	if !device.Overlap(c.dst.Pointer(), c.dst.Len(), c.src.Pointer(), c.src.Len()) {
		return math.MaxInt64
	}
	return offsetIn(c.src, c.dst)
}

// find returns the kernel for a call, or nil. It lacks only Src and Dst.
func (r *recent) find(c *call) *device.SmallCollective {
	for i := range r.forms {
		// Field by field, since building a form to compare takes longer.
		if f := &r.forms[i]; f.op == c.op && f.root == c.root && f.reduction == c.reduction &&
			f.src == shapeOf(c.src) && f.dst == shapeOf(c.dst) && f.offset == c.offset() && c.plain() {
			return &r.kernels[i]
		}
	}
	return nil
}

// add returns the kernel to fill in for a plain call that has passed its checks.
func (r *recent) add(c *call) *device.SmallCollective {
	i := r.oldest
	r.oldest = (i + 1) % len(r.forms)
	r.forms[i] = form{c.op, c.reduction, c.root, shapeOf(c.dst), shapeOf(c.src), c.offset()}
	return &r.kernels[i]
}
