// Package moe moves tokens to the experts of a mixture-of-experts layer, and
// their results back.
//
// A layer takes three collective calls on an [Exchange]:
//
//	route, err := ex.Route(ctx, choices) // count, and learn what will arrive
//	batch, err := ex.Dispatch(ctx, route, moe.Tokens{Rows: x, Weights: w, Results: plait.BF16})
//	runExperts(batch)                    // reads batch.Rows, writes batch.Results
//	err = ex.Combine(ctx, route, moe.Results{Rows: batch.Results}, moe.Sums{Rows: y})
//
// Weights are applied once: by the experts, from Batch.Weights, as here, or in the
// layout by expert by Combine, from Results.Weights.
//
// The backward pass dispatches and combines along the same route. Rows arrive in
// a fixed order and sums are taken in a fixed order, so results repeat bit for
// bit, on host memory and GPUs alike.
//
// For decoding, a fixed exchange ([Spec].Fixed, or the layout [Padded]) leaves the
// counts on the device. Its calls can be captured in a CUDA graph, or split with
// [Exchange.SendDispatch], [Exchange.SendCombine] and [Exchange.Receive].
// With [Spec].Maskable they go on without ranks that are lost.
//
// Tensors may be any memory of the world's device. Combine is fastest when every
// rank's results are in its heap, as Batch.Rows and Batch.Results are.
//
// A team may span islands, with the same calls and the same batches.
// Only the rounding of sums differs; see [Exchange.Combine].
//
// Bad arguments, or lack of memory, fail a call on every rank with the values at
// fault. After [New], and [Exchange.Route] unless it is fixed, the world always goes
// on. After other calls, which peers do not wait in, it goes on only if every rank
// refused the call. [plait.World.Err] tells which.
package moe
