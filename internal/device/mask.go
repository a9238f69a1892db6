package device

import (
	"context"
	"unsafe"
)

// MaskedLane runs a FixedDispatch or a FixedCombine that goes on without the ranks that are lost.
//
// It is a SpanLane with a mirror for every peer, at that peer's number. A rank reads only its own heap, and
// writes only to its own mirror and words in a peer's. So one that is masked while it lives can spoil nothing,
// and ranks need not agree on whom they mask. Every entry of Team.Members is this rank's, which keeps a lane's
// other writes here, and Team has a Status, Failed and Next that the world's failure does not touch.
//
// A roll call comes between the halves. One worker waits for each peer's letter, masks those whose letters
// will not come, and writes empty ones for them. Receive then never waits, and all its workers see one mask.
// A rank sends nothing more to one that it has masked, so two copies of a mirror are still enough.
type MaskedLane struct {
	SpanLane
	Mask  *Mask
	Wires Wires // on the host, if the team spans islands
}

// MaskedDispatch is what a GPU makes of a MaskedLane that dispatches.
type MaskedDispatch struct {
	SpanDispatch
	Mask Mask
}

// MaskedCombine is the same for one that combines.
type MaskedCombine struct {
	SpanCombine
	Mask Mask
}

// Mask is what a lane needs besides its mirrors.
type Mask struct {
	Roll   *Roll
	Masked *uint32 // [Ranks] in device memory: Roll.Masked
	// Notes is the symmetric offset of [Ranks]uint64. A rank changes its word now and then while it waits in a
	// roll call, and sets it to Poison once it will send this one nothing more.
	Notes int64
	// Posts is that of [Ranks]Counter, with the last call whose letter a rank has delivered. This rank's
	// own has the last whose roll it has called.
	Posts   int64
	Mailbox int64 // in a mirror's copy: where letters land. The roll call copies them to Mirrors.Incoming.
	// In a combine, a mirror's stage has [MaxTokens][Depth] rows, and from Gradients on as many rows of those.
	Gradients int64
	Depth     int32
	Places    [MaxRanks]int16 // what Team.Members would be, or -1 for a rank of another island
}

// Roll is host memory through which a team's masked lanes and their caller talk.
type Roll struct {
	Status Status
	Asked  [MaxRanks]uint32 // written by the caller: the next roll call masks these

	// Written by roll calls.
	Masked   [MaxRanks]uint32 // for good
	Partials uint64           // the calls that have gone without some rank
}

// FailCrowded is the failure of a combine in which a token has more than Mask.Depth rows on Peer.
// Values: the token and the depth.
const FailCrowded Failure = 500

// CopyMask writes 1 for each rank that is masked or asked to be, and 0 for the others.
type CopyMask struct {
	Team
	Roll   *Roll
	Masked *uint32 // as in Mask
	Out    *int32
}

// Wires carry a host's writes to ranks of other islands, in order for each. Those to a rank that is lost are dropped.
type Wires interface {
	Put(ctx context.Context, rank int, offset int64, src unsafe.Pointer, size int) error
	Set(ctx context.Context, rank int, offset int64, value uint64) error
	// Settle returns once the sources of all puts may change.
	Settle(ctx context.Context) error
	// Progress serves what has arrived, and reports whether there was any.
	Progress() bool
}

// MaskChannel returns the channel that carries all between two ranks of a team.
func MaskChannel(rank, peer int) int { return (rank + peer) % GateChannels }

// A Masker is a Device that must load the kernels of a MaskedLane. That may wait for all kernels of the
// process, and may be called again.
type Masker interface {
	LoadMaskKernels() error
}
