package plait

import "github.com/plait-comm/plait/internal/fault"

// Error is the type of every error that Plait returns. Its fields are Op, the
// operation; Kind, one of the errors below or that of an ended context; Ranks,
// those at fault; Detail, what was observed; Remedy, if one is known; and Cause,
// the driver's or system's error, if any.
type Error = fault.Error

// The kinds of [Error], for use with [errors.Is].
var (
	ErrInvalid     = fault.ErrInvalid     // a bad argument or setting
	ErrMismatch    = fault.ErrMismatch    // ranks made different calls
	ErrTimeout     = fault.ErrTimeout     // a rank was later than Config.Timeout
	ErrPeerLost    = fault.ErrPeerLost    // a rank died, gave up or left too soon
	ErrClosed      = fault.ErrClosed      // the world or object is closed
	ErrNoMemory    = fault.ErrNoMemory    // the heap cannot grow
	ErrOverflow    = fault.ErrOverflow    // more rows arrived than a batch of fixed shape holds
	ErrPartial     = fault.ErrPartial     // the call was made, but without the ranks that are masked
	ErrUnavailable = fault.ErrUnavailable // the machine lacks something
	ErrSystem      = fault.ErrSystem      // the driver or the kernel refused a call
)
