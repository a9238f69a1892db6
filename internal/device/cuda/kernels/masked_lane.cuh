// The kernels of a fixed exchange that goes on without lost ranks: see device.MaskedLane.
#pragma once
#include "roll_call.cuh"
#include "span_lane.cuh"

PLAIT_KERNEL(plait_masked_dispatch, MaskedDispatch) {
  using B = Build<false, false, true>;
  __shared__ Tables tables;
  const FixedDispatch &call = args.span_dispatch.fixed_dispatch;
  const Mirrors &mirrors = args.span_dispatch.mirrors;
  const Team &team = call.dispatch.team;
  MaskedChannel channel(team, call.lane, mirrors, args.mask);
  bool leads = blockIdx.x == 0;
  if (channel.sends()) {
    send_tokens<B>(call, channel, tables.bins);
    __syncthreads();
    for_each_far_token(call, channel, [&](int rank, int token, const char *staged) {
      return channel.skips(rank) || channel.put(rank, mirrors.stage + row_offset(token, call.stage.pitch), staged, call.stage.pitch);
    });
    __syncthreads();
    if ((leads = is_last_to_send(team))) channel.send_letters(mirrors.marks + team.message.offer.tokens);
  }
  if (channel.receives() && channel.await_roll(leads, mirrors.marks + call.lane.max_tokens)) receive_tokens<B>(call, channel, tables.groups);
  if (leads) channel.end();
  if (channel.receives() && channel.has_failed()) spoil_batch(call);
}

// These return where a mirror has the row of a token that is at some depth, and its gradients.

PLAIT_INLINE int64_t result_offset(const Combine &c, const MaskedChannel &channel, int token, int depth) {
  return channel.mirrors.stage + row_offset(token * channel.mask.depth + depth, c.pitch);
}

PLAIT_INLINE int64_t gradients_offset(const Combine &c, const MaskedChannel &channel, int token, int depth) {
  return channel.mask.gradients + row_offset(token * channel.mask.depth + depth, columns_of(c.model) * sizeof(float));
}

// put_results gives every rank its tokens' rows, this one too.
PLAIT_INLINE void put_results(const FixedCombine &args, const MaskedChannel &channel) {
  __shared__ Senders senders;
  const Combine &c = args.combine;
  const Team &team = c.team;
  const Cut &cut = args.lane.deal.send;
  note_senders(senders, channel);
#pragma unroll 1
  for (int index = first_item(); index < senders.items(team, cut) && !channel.stopped(); index += WARPS * gridDim.x) {
    const Item item(team, args.lane, cut, index);
    if (item.token >= senders.tokens[item.rank] || channel.skips(item.rank)) continue;
    int depth = 0;
    for_each_own_row(c, channel.placed(c.model, team.own, item.rank, item.token), [&](int row, int) {
      if (depth == channel.mask.depth) return;  // the token's rank fails
#pragma unroll 1
      for (int gradients = 0; gradients <= (team.message.call.weights && item.piece == 0); gradients++) {
        const int size = gradients ? columns_of(c.model) * sizeof(float) : team.message.call.row_bytes;
        const Range bytes = gradients ? Range{0, size} : piece_of(cut, item.piece, size);
        const char *from = (gradients ? reinterpret_cast<const char *>(args.row_gradients) : c.rows) + row_offset(row, size);
        const int64_t to = gradients ? gradients_offset(c, channel, item.token, depth) : result_offset(c, channel, item.token, depth);
        channel.put(item.rank, to + bytes.begin, from + bytes.begin, bytes.size());
      }
      depth++;
    });
  }
  __syncthreads();
  channel.begin();
}

// kept_slots returns a warp's copy of a token's slots, in which masked ranks have no terms and each row is a depth.
PLAIT_INLINE const Slot *kept_slots(const Combine &c, const MaskedChannel &channel, int token) {
  __shared__ Slot lists[WARPS][MAX_TOP_K];
  const Slot *slots = channel.placed(c.model, c.team.own, c.team.ranks, token);
  Slot *kept = lists[warp_id()];
  __syncwarp();
#pragma unroll 1
  for (int k = lane_id(); k < c.model.top_k; k += 32) {
    Slot slot = slots[k];
    if (slot.term >= 0 && channel.skips(slot.rank)) slot.term = -1;
    int term = 0, depth = 0;
#pragma unroll 4
    for (int i = 0; i < c.model.top_k; i++) {
      const Slot other = slots[i];
      if (other.term >= 0 && other.term < slot.term) term += !channel.skips(other.rank), depth += other.rank == slot.rank;
    }
    if (depth >= channel.mask.depth) report(c.team, FAIL_CROWDED, slot.rank, nullptr, token, channel.mask.depth), depth = 0;
    kept[k] = {slot.rank, depth, slot.local, -1, int16_t(slot.term < 0 ? -1 : term)};
  }
  __syncwarp();
  return kept;
}

PLAIT_INLINE void sum_kept(const FixedCombine &args, const MaskedChannel &channel) {
  const Combine &c = args.combine;
  const Team &team = c.team;
  const Cut &cut = args.lane.deal.receive;
  channel.finish();
  if (!channel.all_well(warp_id() == 0 && !channel.agree(&Offer::tokens, [](int, int) {}))) return;
#pragma unroll 1
  for (int index = first_item(); index < team.message.offer.tokens * cut.pieces.value; index += WARPS * gridDim.x) {
    const Quotient item = divide(index, cut.pieces);
    const int token = item.whole;
    const Slot *slots = kept_slots(c, channel, token);
    if (team.message.call.weights && item.rest == 0) {
      sum_gradients(c, slots, token, [&](Slot slot) -> const float * {
        return own_at<float>(team, channel.part(slot.rank, gradients_offset(c, channel, token, slot.row)));
      });
    }
    sum_token<DeepSum>(c, slots, token, piece_of(cut, item.rest, team.message.call.row_bytes), [&](Slot slot) -> const char * {
      return own_at(team, channel.part(slot.rank, result_offset(c, channel, token, slot.row)));
    });
  }
}

PLAIT_KERNEL(plait_masked_combine, MaskedCombine) {
  const FixedCombine &call = args.span_combine.fixed_combine;
  const Team &team = call.combine.team;
  MaskedChannel channel(team, call.lane, args.span_combine.mirrors, args.mask);
  bool leads = blockIdx.x == 0;
  if (channel.sends()) {
    put_results(call, channel);
    if ((leads = is_last_to_send(team))) channel.announce(channel.prepare()), channel.send_letters(sizeof(Message));
  }
  if (channel.receives() && channel.await_roll(leads, sizeof(Message))) sum_kept(call, channel);
  if (leads) channel.end();
  if (channel.receives() && channel.has_failed()) spoil_sums(call.combine);
}

PLAIT_KERNEL(plait_copy_mask, CopyMask) {
  if (threadIdx.x < args.team.ranks) args.out[threadIdx.x] = args.masked[threadIdx.x] | load_relaxed(&args.roll->asked[threadIdx.x]);
}
