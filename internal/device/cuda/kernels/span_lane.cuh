// The kernels of a fixed exchange that spans islands: see device.SpanLane.
#pragma once
#include "fixed_combine.cuh"
#include "fixed_dispatch.cuh"
#include "span_channel.cuh"

// for_each_far_token calls put(rank, token, staged), until that fails, for the tokens that this block has staged and
// the ranks with mirrors that need them. A warp takes a slot, and puts its token if that is the first on its rank.
template <class F>
PLAIT_INLINE void for_each_far_token(const FixedDispatch &args, const LaneChannel &channel, F put) {
  const Range mine = staged_here(args);
#pragma unroll 1
  for (int item = warp_id(); item < mine.size() * args.dispatch.model.top_k && !channel.stopped(); item += WARPS) {
    const Quotient place = divide(item, args.lane.deal.top_k);
    const int token = mine.begin + place.whole, k = place.rest;
    const char *staged = staged_token(args, channel.parity(), args.dispatch.team.own, token);
    const Slot *slots = reinterpret_cast<const Slot *>(staged + args.stage.slots);
    const int rank = slots[k].rank;
    bool follows = false;
    for_each_lane<false>(k, [&](int earlier) { follows |= earlier < k && slots[earlier].rank == rank; });
    if (__any_sync(ALL_LANES, follows) || rank < 0 || !is_far<true>(args, rank)) continue;
    if (!put(rank, token, staged)) return;
  }
}

PLAIT_INLINE void put_tokens(const FixedDispatch &args, const LaneChannel &channel) {
  for_each_far_token(args, channel, [&](int rank, int token, const char *staged) {
    const Mirror mirror(args, rank, channel.parity());
    return mirror.put(mirror.remote(mirror.stage() + row_offset(token, args.stage.pitch)), staged, args.stage.pitch);
  });
}

// What a dispatch puts has two copies, so it need not settle.
PLAIT_KERNEL(plait_span_dispatch, SpanDispatch) {
  using B = Build<false, false, true>;
  __shared__ Tables tables;
  const FixedDispatch &call = args.fixed_dispatch;
  const Team &team = call.dispatch.team;
  SpanChannel channel(team, call.lane, args.mirrors);
  if (channel.sends()) {
    send_tokens<B>(call, channel, tables.bins);
    __syncthreads();
    put_tokens(call, channel);
    __syncthreads();
    if (is_last_to_send(team)) channel.send_letters(args.mirrors.marks + team.message.offer.tokens);
  }
  if (channel.receives() && channel.open_letters()) receive_tokens<B>(call, channel, tables.groups);
  if (channel.receives() && channel.has_failed()) spoil_batch(call);
}

PLAIT_KERNEL(plait_span_combine, SpanCombine) {
  const FixedCombine &call = args.fixed_combine;
  const Team &team = call.combine.team;
  SpanChannel channel(team, call.lane, args.mirrors);
  const bool is_last = channel.sends() && push_results<false, true>(call, channel);
  if (is_last) channel.announce(channel.prepare()), channel.send_letters(sizeof(Message));
  if (channel.receives() && channel.open_letters()) sum_results<false>(call, channel);
  if (is_last) channel.settle();
  if (channel.receives() && channel.has_failed()) spoil_sums(call.combine);
}
