// One thread's part in a communicator: its lane, and the one function that owns every wait.
#pragma once

#include "collectives/algorithms/workspace.cuh"

namespace allsum::collectives {

DEVICE RankSet only(uint32 rank) { return RankSet(1) << rank; }

// Whether a wait can end well after some other rank has gone.
enum class Needs { kMissingRanks, kAllRanks };

template <class Geometry> class Member {
  // A rank that is gone may have finished the call just before a live peer's header reaches us.
  static constexpr uint64 kGraceNs = 400'000'000;
  static constexpr uint64 kLongWaitNs = 50'000'000;

 public:
  using Lane = typename Geometry::Lane;
  static constexpr int kRanks = Geometry::kRanks;

  explicit DEVICE Member(const Membership<Geometry>& membership) : membership_(membership) {}

  DEVICE uint32 rank() const { return membership_.rank; }
  DEVICE Lane& lane() const { return membership_.own[block()]; }
  DEVICE Mailbox& mailbox_at(uint32 peer) const { return *at_peer(peer, &lane().from[rank()]); }
  DEVICE Status& status() const { return *membership_.status; }
  DEVICE bool has_failed_before() const { return load_relaxed(&lane().failed); }

  // The place in a peer's workspace that matches one in ours.
  template <class T> DEVICE T* at_peer(uint32 peer, T* ours) const {
    uint32 offset = reinterpret_cast<char*>(ours) - reinterpret_cast<char*>(membership_.own);
    return reinterpret_cast<T*>(reinterpret_cast<char*>(membership_.workspaces[peer]) + offset);
  }

  // Poll `missing` until it returns no rank. A wait that must end sooner records why, and fails the next vote.
  // It never traps, so the CUDA context survives.
  template <Needs needs = Needs::kMissingRanks, class Poll> DEVICE bool wait(Poll missing) {
    Backoff backoff;
    Vigil vigil = {};
    while (RankSet ranks = missing()) {
      if (!backoff.pause()) continue;
      vigil = check(membership_, vigil, ranks, needs);
      if (vigil.over) return healthy_ = false;
    }
    return true;
  }

  // A block barrier that says whether every wait of every thread has ended well.
  DEVICE bool vote() { return healthy_ = all_threads(healthy_); }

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
  struct Vigil {
    uint64 start_ns;
    RankSet gone;  // as of the previous check, so a poll has since looked for their last words
    bool over;
  };

  static OUTLINED Vigil check(const Membership<Geometry>& membership, Vigil vigil, RankSet missing, Needs needs) {
    Status& status = *membership.status;
    uint64 time_ns = now_ns();
    uint64 start_ns = vigil.start_ns ? lesser(vigil.start_ns, time_ns) : time_ns;  // a GPU's clock can be set back
    uint64 waited_ns = time_ns - start_ns + 1;

    Failure failure = kNone;
    if (load_relaxed(&status.abort) | load_relaxed(&status.failure)) failure = kAborted;
    else if (missing & vigil.gone || (needs == Needs::kAllRanks && vigil.gone && waited_ns > kGraceNs)) failure = kLost;
    else if (waited_ns > load_relaxed(&status.timeout_ns)) failure = kTimeout;
    else if (interrupted(waited_ns)) failure = kInterrupted;

    RankSet marked = failure || waited_ns > kLongWaitNs ? missing : 0;
    ROLLED for (int peer = 0; peer < kRanks; ++peer) {
      if (marked & only(peer)) store_relaxed(&status.waited_ns[peer], waited_ns);
    }
    if (failure) record(membership, failure);
    return {start_ns, RankSet(load_relaxed(&status.gone)), failure != kNone};
  }

  static OUTLINED void record(const Membership<Geometry>& membership, Failure failure) {
    if (failure == kAborted && load_relaxed(&membership.status->failure)) return;  // another thread is recording
    ROLLED for (uint32 lane = 0; lane < membership.lanes; ++lane) store_relaxed(&membership.own[lane].failed, 1);
    if (!load_relaxed(&membership.status->failure)) store_release(&membership.status->failure, failure);
  }

  const Membership<Geometry>& membership_;
  bool healthy_ = true;
};

}  // namespace allsum::collectives
