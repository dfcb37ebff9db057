// One thread's part in a communicator: its channel, and the one function that owns every wait.
#pragma once

#include "collectives/algorithms/device/timing.cuh"
#include "collectives/algorithms/device/workspace.cuh"

namespace allsum::collectives {

DEVICE RankSet only(uint32 rank) { return RankSet(1) << rank; }

// Whether a wait can end well after some other rank has gone. The last two wait for ranks to arrive, and are timed.
enum class Needs {
  kMissingRanks,
  kAllRanks,  // all watchers wait together
  kAnyRank,   // one thread waits for the first of several transfers
};

template <class G> class Member {
  // A rank that is gone may have finished the call just before a live peer's header reaches us.
  static constexpr uint64 kGraceNs = 400'000'000;
  static constexpr uint64 kLongWaitNs = 50'000'000;

 public:
  using Geometry = G;
  using Channel = typename Geometry::Channel;
  static constexpr int kRanks = Geometry::kRanks;

  explicit DEVICE Member(const Membership<Geometry>& membership) : membership_(membership) {}
  Member(const Member&) = delete;

  DEVICE ~Member() {
    if (is_timekeeper() && membership_.trace) stamp_end(*membership_.trace);
  }

  DEVICE uint32 rank() const { return membership_.rank; }
  DEVICE Channel& channel() const { return membership_.own_channels()[block()]; }
  DEVICE auto& state() const { return membership_.channel_states()[block()]; }
  DEVICE Mailbox& mailbox_at(uint32 peer) const { return *at_peer(peer, &channel().from[rank()]); }
  DEVICE Status& status() const { return *membership_.status; }

  // A call that follows a failed one of another communicator fails too, since it may have that call's output as its input.
  DEVICE bool may_start() const {
    uint64 failed = load_relaxed(&state().failed), halted = kOnGpu ? load_relaxed(membership_.halted + block() % kHaltCopies * kHaltStride) : 0;
    if (is_timekeeper()) note_start(membership_);
    if (!(failed | halted)) return true;
    if (!failed) record(membership_, kHalted);
    return false;
  }

  // The place in a peer's workspace that matches one in ours.
  template <class T> DEVICE T* at_peer(uint32 peer, T* ours) const {
    uint32 offset = reinterpret_cast<char*>(ours) - membership_.own;
    return reinterpret_cast<T*>(reinterpret_cast<char*>(membership_.workspaces[peer]) + offset);
  }

  // Poll `missing` until it returns no rank. A wait that must end sooner records why, and fails the next vote.
  // It never traps, so the CUDA context survives.
  template <Needs needs = Needs::kMissingRanks, class Poll> DEVICE bool wait(Poll missing) {
    constexpr bool kIsTimed = kCounts && needs != Needs::kMissingRanks;
    Backoff backoff;
    WaitState checked = {};
    Arrival arrival = {};
    while (RankSet ranks = missing()) {
      arrival.missed = ranks;
      if (kIsTimed && ++arrival.polls == kFirstTimedPoll) arrival.since_ns = now_ns();
      if (!backoff.pause()) continue;
      checked = check(membership_, checked, ranks, needs);
      if (checked.over) break;
    }
    if constexpr (kIsTimed) {
      bool counts = block() == 0 && arrival.since_ns && !checked.over && (membership_.trace || now_ns() - arrival.since_ns >= kLeastCountedNs);
      if (needs == Needs::kAllRanks ? any_watcher(counts) : counts) count(membership_, arrival, checked, needs);
    }
    if (checked.over) healthy_ = false;
    return !checked.over;
  }

  // A block barrier that says whether every wait of every thread has ended well.
  DEVICE bool vote() { return healthy_ = all_threads(healthy_); }

  // Fail the next vote, and leave it to another thread to record why.
  DEVICE void give_up() { healthy_ = false; }

  DEVICE bool fail(Failure failure) {
    record(membership_, failure);
    return healthy_ = false;
  }

  DEVICE bool fail_pair(Failure failure, uint32 sender, Signature sent, Signature expected) {
    status().sender = sender;
    status().signatures[0] = sent;
    status().signatures[1] = expected;
    return fail(failure);
  }

 private:
  struct WaitState {
    uint64 start_ns;
    RankSet gone;  // as of the previous check, so a poll has since looked for their last words
    bool over;
  };

  struct Arrival {
    uint64 since_ns;
    uint32 polls;
    RankSet missed;  // by the last poll that missed any
  };

  static OUTLINED void count(const Membership<Geometry>& membership, Arrival arrival, WaitState state, Needs needs) {
    uint64 waited_ns = now_ns() - arrival.since_ns;
    RankSet last = needs == Needs::kAllRanks ? last_to_arrive<kRanks>(arrival.polls, arrival.missed) : arrival.missed;
    if (!last || state.over) return;
    // Only the host's clock leaves out the time in which the process was suspended, but it is coarse.
    if (state.start_ns) waited_ns = lesser(waited_ns, load_relaxed(&membership.status->clock_ns) - state.start_ns + kLongWaitNs);
    count_wait<kRanks>(*membership.status, membership.trace, last, waited_ns);
  }

  static OUTLINED WaitState check(const Membership<Geometry>& membership, WaitState state, RankSet missing, Needs needs) {
    Status& status = *membership.status;
    uint64 time_ns = load_relaxed(&status.clock_ns), start_ns = state.start_ns ? state.start_ns : time_ns;
    uint64 waited_ns = time_ns - start_ns + 1;

    Failure failure = kNone;
    if (load_relaxed(&status.abort) | load_relaxed(&status.failure)) failure = kAborted;
    else if (missing & state.gone || (needs == Needs::kAllRanks && state.gone && waited_ns > kGraceNs)) failure = kLost;
    else if (waited_ns > load_relaxed(&status.timeout_ns)) failure = kTimeout;
    else if (interrupted(status.handler_raised, time_ns, waited_ns)) failure = kInterrupted;

    RankSet marked = failure || waited_ns > kLongWaitNs ? missing : 0;
    ROLLED for (int peer = 0; peer < kRanks; ++peer) {
      if (marked & only(peer)) store_relaxed(&status.waited_ns[peer], waited_ns);
    }
    if (marked && !failure) store_relaxed(&status.serial, membership.serial);
    if (failure) record(membership, failure);
    return {start_ns, RankSet(load_relaxed(&status.gone)), failure != kNone};
  }

  static OUTLINED void record(const Membership<Geometry>& membership, Failure failure) {
    if (failure == kAborted && load_relaxed(&membership.status->failure)) return;  // another thread is recording
    ROLLED for (uint32 channel = 0; channel < membership.channels; ++channel) store_relaxed(&membership.channel_states()[channel].failed, 1);
    ROLLED for (uint32 copy = 0; kOnGpu && copy < kHaltCopies; ++copy) store_relaxed(membership.halted + copy * kHaltStride, 1);
    if (load_relaxed(&membership.status->failure)) return;
    store_relaxed(&membership.status->serial, membership.serial);
    store_release(&membership.status->failure, failure);
  }

  const Membership<Geometry>& membership_;
  bool healthy_ = true;
};

}  // namespace allsum::collectives
