// A kernel's meeting on a lane that goes on without lost ranks: see device.MaskedLane.
#pragma once
#include "span_channel.cuh"

class MaskedChannel : public LaneChannel {
  using Warp = plait::Warp;

 public:
  PLAIT_INLINE MaskedChannel(const Team &team, const Lane &lane, const Mirrors &mirrors, const Mask &mask)
      : LaneChannel(team, lane, lane.halves), mirrors(mirrors), mask(mask) {}

  // The mask changes only in a roll call, which comes after all blocks have sent and before any receives.
  PLAIT_INLINE bool skips(int rank) const { return mask.masked[rank]; }

  // part returns the offset of a part of a rank's mirror, in any heap.
  PLAIT_INLINE int64_t part(int rank, int64_t offset) const { return mirrors.offset + (2 * rank + parity()) * mirrors.copy + offset; }

  // put is for a warp, and writes to this rank's mirror on another.
  PLAIT_INLINE bool put(int rank, int64_t offset, const char *from, uint64_t bytes) const {
    if (mask.places[rank] < 0) return far_put<Warp>(team, mirrors.reach.far, rank, channel_to(rank), part(team.rank, offset), from, bytes);
    return copy_together<Warp>(mapped(rank, part(team.rank, offset)), from, bytes), true;
  }

  // send_letters is for the last block to send, once the call is announced here.
  PLAIT_INLINE void send_letters(int bytes) const {
    if (any_block_failed(team)) return;
#pragma unroll 1
    for (int i = 1 + warp_id(); i < team.ranks; i += WARPS) {
      const int rank = team.rank + i - (team.rank + i < team.ranks ? 0 : team.ranks);
      if (skips(rank)) continue;
      Message &letter = *own_at<Message>(team, part(rank, mirrors.outgoing));
      if (lane_id() < MESSAGE_WORDS) words_of(letter)[lane_id()] = words_of(from(team.rank).messages[parity()])[lane_id()];
      __syncwarp();
      if (put(rank, mask.mailbox, reinterpret_cast<char *>(&letter), bytes)) set(rank, mask.posts + team.rank * sizeof(Counter), number());
    }
  }

  // await_roll returns once every peer has a letter of so many bytes here, or stand-ins for them. One block leads.
  PLAIT_INLINE bool await_roll(bool leads, int bytes) const {
    if (leads && call_roll()) open_letters(bytes);
    const uint64_t start = now_ns();
    const auto is_over = [&]() -> uint64_t {
      // A roll call ends by itself, unless its block cannot start.
      if (int64_t(now_ns() - start) / 4 > team.timeout) report(team, FAIL_TIMEOUT, team.rank);
      return load_acquire(&post_of(team.rank)) >= number() || load_acquire(team.failed);
    };
    while (warp_id() == 0 && !first<Warp>(is_over)) serve_gates();
    return !has_failed();
  }

  // end is for the block that leads. It waits until what was put may change, and parts with the peers after a failure.
  PLAIT_INLINE void end() const {
    if (mirrors.reach.lends && warp_id() < GATE_CHANNELS) far_settle<Warp>(team, mirrors.reach.far, warp_id());
    if (has_failed()) tell(is_peer() && !skips(threadIdx.x), POISON);
  }

  // has_failed comes after the block's last write, so either it spoils its results or one that fails later does.
  PLAIT_INLINE bool has_failed() const {
    __syncthreads();
    return any_block_failed(team);
  }

  const Mirrors &mirrors;
  const Mask &mask;

 private:
  // In a roll call, thread r deals with rank r.
  PLAIT_INLINE bool is_peer() const { return threadIdx.x < team.ranks && threadIdx.x != team.rank; }
  PLAIT_INLINE uint64_t &post_of(int rank) const { return own_at<Counter>(team, mask.posts)[rank].value; }
  PLAIT_INLINE char *mapped(int rank, int64_t offset) const { return team.heap + mask.places[rank] * team.span + offset; }
  PLAIT_INLINE int channel_to(int rank) const { return unsigned(rank + team.rank) % GATE_CHANNELS; }

  PLAIT_INLINE bool has_left(int rank) const {
    return mask.places[rank] < 0 ? has_gone(mirrors.reach.far, rank) : load_acquire(&team.status->gone[rank]);
  }

  // set is for a warp, and comes after its puts to the rank.
  PLAIT_INLINE void set(int rank, int64_t offset, uint64_t value) const {
    __syncwarp();
    if (mask.places[rank] < 0) {
      far_update<Warp>(team, mirrors.reach.far, rank, channel_to(rank), offset, {UPDATE_SET, value, 0});
    } else if (lane_id() == 0) {
      store_release(reinterpret_cast<uint64_t *>(mapped(rank, offset)), value);
    }
  }

  // tell leaves a note with the rank of each thread that is chosen.
  PLAIT_INLINE void tell(bool chosen, uint64_t note) const {
#pragma unroll 1
    for (unsigned lanes = __ballot_sync(ALL_LANES, chosen); lanes; lanes &= lanes - 1) {
      set(32 * warp_id() + __ffs(lanes) - 1, mask.notes + team.rank * sizeof(uint64_t), note);
    }
  }

  // serve_gates is for a warp that waits.
  PLAIT_INLINE void serve_gates() const {
    if (mirrors.reach.far.gate) serve<Warp>(*mirrors.reach.far.gate);
    if (team.relief) serve<Warp>(*team.relief);
    relax();
  }

  // call_roll waits for the peers that are not masked, and masks those that will not send.
  PLAIT_INLINE bool call_roll() const {
    if (threadIdx.x == 0 && load_acquire(&from(team.rank).counter.value) != number()) report(team, FAIL_LANE, team.rank);
    if (has_failed()) return false;
    const int peer = is_peer() ? threadIdx.x : team.rank;
    const uint64_t *note = own_at<uint64_t>(team, mask.notes) + peer;
    const uint64_t first_note = load_acquire(note), start = now_ns();
    const bool present = is_peer() && !skips(peer);
    bool lost = present && load_relaxed(&mask.roll->asked[peer]), waits = present && !lost;
    uint64_t reminded = start;
#pragma unroll 1
    for (unsigned spins = 1;; spins++) {
      const bool looks = spins % 64 == 0;  // at the host's memory and the clock
      if (waits) {
        // The letter is looked for last, since a peer may send and then leave. One that is waiting itself gets longer.
        const uint64_t last_note = load_acquire(note);
        lost = last_note == POISON || (looks && (load_relaxed(&mask.roll->asked[peer]) || has_left(peer) ||
                                                 int64_t(now_ns() - start) >> (last_note != first_note) > team.timeout));
        const bool arrived = load_acquire(&post_of(peer)) >= number();
        waits = !lost && !arrived, lost = lost && !arrived;
      }
      if (!__syncthreads_or(waits)) break;
      if (warp_id() < 4) serve_gates();
      if (!looks) continue;
      if (threadIdx.x == 0 && load_acquire(&team.status->abort)) report(team, FAIL_ABORTED, team.rank);
      if (has_failed()) return false;
      if (__syncthreads_or(threadIdx.x == 0 && int64_t(now_ns() - reminded) > team.timeout / 4)) tell(present && !lost, reminded = now_ns());
    }
    if (lost) mask.masked[peer] = 1, store_release(&mask.roll->masked[peer], 1u);
    tell(lost, POISON);
    if (__syncthreads_or(skips(peer)) && threadIdx.x == 0) store_release(&mask.roll->partials, load_acquire(&mask.roll->partials) + 1);
    return true;
  }

  // open_letters copies the letters to where no peer writes. A masked rank's has this rank's call, and no tokens.
  PLAIT_INLINE void open_letters(int bytes) const {
    constexpr int MESSAGE = sizeof(Message) / 4, TOKENS = (offsetof(Message, offer) + offsetof(Offer, tokens)) / 4;
    const uint32_t *own = reinterpret_cast<const uint32_t *>(&from(team.rank).messages[parity()]);
#pragma unroll 1
    for (int rank = warp_id(); rank < team.ranks; rank += WARPS) {
      if (rank == team.rank) continue;
      const uint32_t *mailbox = skips(rank) ? nullptr : own_at<uint32_t>(team, part(rank, mask.mailbox));
#pragma unroll 1
      for (int at = lane_id(); 4 * at < bytes; at += 32) {
        const uint32_t word = mailbox ? mailbox[at] : at < MESSAGE && at != TOKENS ? own[at] : 0;
        own_at<uint32_t>(team, part(rank, mirrors.incoming))[at] = word;
        if (at < MESSAGE) reinterpret_cast<uint32_t *>(&from(rank).messages[parity()])[at] = word;
      }
      if (lane_id() == 0) from(rank).counter.value = number();
    }
    __syncthreads();
    if (threadIdx.x == 0) store_release(&post_of(team.rank), number());
  }
};
