// Combine in a fixed exchange: see device.FixedCombine. In the USUAL formats, top-k
// is at most 32, rows are whole vectors of BF16, and there are no gradients.
#pragma once
#include "combine.cuh"
#include "mirror.cuh"

// With few tokens a sum waits on latency, so all its rows are in flight at once.
using DeepSum = SumShape<1, 8>;

// pushed_row returns where a rank expects one term of a token's sum.
PLAIT_INLINE char *pushed_row(const FixedCombine &args, int parity, int rank, int token, int term) {
  const Combine &c = args.combine;
  return heap_at(c.team, rank, c.ring + (parity ? args.ring_copy : 0) + row_offset(token * c.terms + term, c.pitch));
}

PLAIT_INLINE float *pushed_gradients(const FixedCombine &args, int parity, int rank, int token, int term) {
  const Model &model = args.combine.model;
  const int64_t row = (int64_t(parity) * args.lane.max_tokens + token) * model.top_k + term;
  return heap_at<float>(args.combine.team, rank, args.gradients_inbox) + row * columns_of(model);
}

// put_result pushes a whole row and its gradients to another island.
PLAIT_INLINE void put_result(const FixedCombine &args, int parity, Item item, int row, int term) {
  const Combine &c = args.combine;
  const Mirror mirror(args, item.rank, parity);
  const int row_bytes = c.team.message.call.row_bytes, columns = columns_of(c.model);
#pragma unroll 1
  for (int gradients = 0; gradients <= c.team.message.call.weights; gradients++) {
    const void *to = pushed_row(args, parity, c.team.rank, item.token, term);
    if (gradients) to = pushed_gradients(args, parity, c.team.rank, item.token, term);
    const unsigned bytes = gradients ? columns * sizeof(float) : row_bytes;
    mirror.put(to, (gradients ? reinterpret_cast<const char *>(args.row_gradients) : c.rows) + row_offset(row, bytes), bytes);
  }
}

// note_senders is for a block, and finds the tokens in the lane's last call.
PLAIT_INLINE void note_senders(Senders &senders, const LaneChannel &channel) {
  if (warp_id() == 0) {
    int seen = 0;
    for (int rank = lane_id(); rank < channel.team.ranks; rank += 32) senders.note(rank, channel.earlier_offer(rank).tokens, seen);
    senders.close(seen);
  }
  __syncthreads();
}

// push_results reports whether this block was the last to finish. With SPAN, the
// arguments are the start of a SpanCombine, and a piece is a whole row.
template <bool USUAL, bool SPAN = false>
PLAIT_INLINE bool push_results(const FixedCombine &args, const LaneChannel &channel) {
  __shared__ Senders senders;
  const Combine &c = args.combine;
  const Team &team = c.team;
  const Cut &cut = args.lane.deal.send;
  const int row_bytes = team.message.call.row_bytes, columns = columns_of(c.model);
  note_senders(senders, channel);

#pragma unroll 1
  for (int index = first_item(); index < senders.items(team, cut) && !channel.stopped(); index += WARPS * gridDim.x) {
    const Item item(team, args.lane, cut, index);
    if (item.token >= senders.tokens[item.rank] || (item.rank == team.rank && !channel.split())) continue;
    for_each_own_row(c, channel.placed(c.model, team.own, item.rank, item.token), [&](int64_t row, int term) {
      if (is_far<SPAN>(args, item.rank)) return put_result(args, channel.parity(), item, row, term);
      char *to = pushed_row(args, channel.parity(), item.rank, item.token, term);
      const Range bytes = piece_of(cut, item.piece, row_bytes);
      if constexpr (USUAL) {
        copy_words<uint4, COPY_DEPTH>(c.rows + row * row_bytes, bytes, 1, [&](int) { return to; });
      } else {
        if (team.message.offer.rows == PRIVATE) push_row(c, row, bytes, to);
#pragma unroll 1
        for (int column = lane_id(); column < columns && team.message.call.weights && item.piece == 0; column += 32) {
          pushed_gradients(args, channel.parity(), item.rank, item.token, term)[column] = args.row_gradients[row * columns + column];
        }
      }
    });
  }
  __syncthreads();
  channel.begin();
  return is_last_to_send(team);
}

template <bool USUAL>
PLAIT_INLINE bool sum_results(const FixedCombine &args, LaneChannel &channel) {
  __shared__ const char *in_place[MAX_RANKS];  // a rank's rows, unless it pushed them
  const Combine &c = args.combine;
  const Team &team = c.team;
  const Call &call = team.message.call;
  const Cut &cut = args.lane.deal.receive;
  if (!channel.all_well(warp_id() == 0 && !channel.hear())) return false;
  channel.finish();

  // A token's slots are on their way while the block compares the calls.
  int index = first_item(), token, piece;
  const Slot *slots;
  Slot slot;
  float weight;
  const auto fetch = [&] {
    const Quotient item = divide(index, cut.pieces);
    token = item.whole, piece = item.rest, slots = channel.placed(c.model, team.own, team.ranks, token);
    const bool has_slot = token < team.message.offer.tokens && lane_id() < c.model.top_k;
    slot = has_slot ? slots[lane_id()] : no_slot();
    weight = has_slot ? weight_of(c, token, lane_id()) : 0;
  };
  fetch();
  const auto note = [&](int rank, int64_t rows) {
    in_place[rank] = rows != PRIVATE ? heap_at(team, rank, rows) : rank == team.rank && !channel.split() ? c.rows : nullptr;
  };
  if (!channel.all_well(warp_id() == 0 && !channel.agree(&Offer::rows, note))) return false;

  const auto locate = [&](Slot slot) -> const char * {
    const char *rows = in_place[slot.rank];
    return rows ? rows + row_offset(slot.row, call.row_bytes) : pushed_row(args, channel.parity(), team.rank, token, slot.term);
  };
#pragma unroll 1
  while (token < team.message.offer.tokens) {
    const Range bytes = piece_of(cut, piece, call.row_bytes);
    if constexpr (USUAL) {
      Terms terms(c, token);
      terms.add(slot, weight, locate);
      __syncwarp();
      sum_vectors<DeepSum, BF16>(c.out + row_offset(token, call.row_bytes), bytes, terms.list, terms.count);
    } else {
      if (call.weights && piece == 0) {
        sum_gradients(c, slots, token, [&](Slot slot) -> const float * {
          if (slot.rank == team.rank && !channel.split()) return args.row_gradients + int64_t(slot.row) * columns_of(c.model);
          return pushed_gradients(args, channel.parity(), team.rank, token, slot.term);
        });
      }
      sum_token<DeepSum>(c, slots, token, bytes, locate);
    }
    index += WARPS * gridDim.x;
    fetch();
  }
  return true;
}

template <bool USUAL>
PLAIT_INLINE void fixed_combine(const FixedCombine &args) {
  const Team &team = args.combine.team;
  LaneChannel channel(team, args.lane, args.lane.halves);
  if (channel.sends()) {
    const bool pushes = team.message.offer.rows == PRIVATE || team.message.call.weights;
    if (pushes ? push_results<USUAL>(args, channel) : blockIdx.x == 0) channel.announce(channel.prepare());
  }
  if (channel.receives() && !sum_results<USUAL>(args, channel)) spoil_sums(args.combine);
}

PLAIT_KERNEL(plait_fixed_combine, FixedCombine) { fixed_combine<false>(args); }
PLAIT_KERNEL(plait_usual_combine, FixedCombine) { fixed_combine<true>(args); }
