// Direct algorithms, for arrays that peers can address. Inputs are read where they lie:
//
//   agree     Each header says where the sender's arrays lie, and shows that they are ready.
//   ...       One of the forms below.
//   barrier   No rank goes on while a peer still reads its input or writes its output.
//
// A rank with an ordinary array runs `Fallback` and sends no address. Then all the others run it too, as they do when
// their arrays have led them to different forms.
#pragma once

#include "collectives/algorithms/staged.cuh"

namespace allsum::collectives {

// The ranks' notes. An input's address is a multiple of 16, and carries the name of the sender's form.
template <class Call> struct PeerArrays {
  using Input = decltype(Call::input);
  using Output = decltype(Call::output);

  const Note* notes;

  template <class Operand = Input> DEVICE auto input(int rank, Span span, Window window) const {
    return bit_cast<Operand>(notes[rank].first & -kShortcutValues).template slice<Use::kShared>(span, window);
  }

  DEVICE auto output(int rank, Span span, Window window) const { return bit_cast<Output>(notes[rank].second).slice(span, window); }

  template <class Reduction, class Store> DEVICE void reduce(Span span, Window window, Store store) const {
    auto operand = [&](int rank, uint32 at, auto& value) { load_into(value, input(rank, span, window), at); };
    reduce_slices<Reduction, Call::kRanks>(window.bytes_of(span), operand, store);
  }
};

// Earlier kernels wrote the input, and have ended. So a header needs no release, but those who read it acquire it.
template <class Form, class Fallback> struct Direct : Algorithm {
  Note watched_note;  // on a GPU, where a watcher has one rank

  template <class Call> DEVICE void preload(const Call& call) {
    for_watched_ranks<Call::kRanks>([&](uint32 rank) { watched_note = note(call, rank); });
  }

  template <class Group, class Call> DEVICE void announce(Group& group, const Call& call) const {
    group.announce([&](uint32 peer) { return kOnGpu ? watched_note : note(call, peer); });
  }

  template <class Group, class Call> DEVICE bool run(Group& group, const Call& call) const {
    BLOCK_SHARED Note notes[Group::kRanks];
    for_watched_ranks<Group::kRanks>([&](uint32 rank) {
      if (rank == group.rank()) notes[rank] = kOnGpu ? watched_note : note(call, rank);
    });
    if (!group.agree_and_read(notes)) return group.retract_note();
    bool all_alike = true;
    UNROLL for (Note note : notes) all_alike &= note.first % kShortcutValues == Form::kName;
    if (all_alike) return Form::run(group, call, PeerArrays<Call>{notes}) || group.retract_arrival();
    Fallback fallback;
    fallback.preload(call);
    return fallback.run(group, call);
  }

 private:
  template <class Call> static DEVICE Note note(const Call& call, uint32 peer) {
    uint64 input = call.input_segment.address_at(peer, call.input.data);
    return {input ? input | Form::kName : 0, Form::kWritesPeers ? call.output_segment.address_at(peer, call.output.data) : 0};
  }
};

struct DirectForm : Staged {
  static constexpr bool kWritesPeers = false;

 protected:
  template <bool WritesPeers = false, class Group, class Step> static DEVICE bool in_one_phase(Group& group, Windows windows, Step step) {
    for_windows(windows, [&](Window window) { return step(window), true; });
    return WritesPeers ? group.barrier() : group.barrier_after_loads();
  }
};

// For arrays from `Communicator.empty`: each rank reduces its piece of every input and writes it to every output.
// After a failure, the host moves this rank's output to new pages, where a peer that wakes in mid-call cannot write.
template <class Reduction> struct WritingAllReduce : DirectForm {
  static constexpr Shortcut kName = kWritingAllReduce;
  static constexpr bool kWritesPeers = true;

  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call, PeerArrays<Call> peers) {
    Span piece = call.direct_piece(group.rank());
    return in_one_phase<kWritesPeers>(group, {piece.bytes, call.direct_window_bytes}, [&](Window window) {
      auto outputs = copies<Group::kRanks>([&](int rank) { return peers.output(rank, piece, window); });
      peers.template reduce<Reduction>(piece, window, store_in(outputs));
    });
  }
};

// Each rank reduces all of every input. So it must not write its own.
template <class Reduction> struct ReadingOneShot : DirectForm {
  static constexpr Shortcut kName = kReadingOneShot;

  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call, PeerArrays<Call> peers) {
    Span whole = {0, call.input_bytes};
    return in_one_phase(group, {whole.bytes, Group::kRanks * call.direct_window_bytes}, [&](Window window) {
      peers.template reduce<Reduction>(whole, window, store_in(call.output.slice(whole, window)));
    });
  }
};

// Each rank reduces its piece of every input and publishes it, and collects the other pieces.
template <class Reduction> struct ReadingTwoShot : DirectForm {
  static constexpr Shortcut kName = kReadingTwoShot;

  template <class Call> struct Pieces {
    const Call& call;

    DEVICE auto incoming(uint32 owner, Window window) const { return call.output.slice(call.direct_piece(owner), window); }
  };

  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call, PeerArrays<Call> peers) {
    Pieces<Call> pieces = {call};
    auto reduce_and_publish = [&](Window window) {
      auto published = publication(group);
      auto output = pieces.incoming(group.rank(), window);
      peers.template reduce<Reduction>(call.direct_piece(group.rank()), window, [&](uint32 at, auto result) {
        published.store(at, result);
        output.store(at, result);
      });
    };
    Windows windows = {call.direct_piece(0).bytes, call.direct_window_bytes};
    return pipeline(group, windows, reduce_and_publish, [&](Window window) { collect(group, pieces, window); });
  }
};

template <class Reduction> struct ReadingReduceScatter : DirectForm {
  static constexpr Shortcut kName = kReadingReduceScatter;

  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call, PeerArrays<Call> peers) {
    Span own = call.sends[group.rank()];
    return in_one_phase(group, {own.bytes, call.direct_window_bytes}, [&](Window window) {
      peers.template reduce<Reduction>(own, window, store_in(call.incoming(group.rank(), window)));
    });
  }
};

struct ReadingAllGather : DirectForm {
  static constexpr Shortcut kName = kReadingAllGather;

  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call, PeerArrays<Call> peers) {
    // A peer's input may end inside a vector where ours does not. Reading all of that vector stays inside its page.
    using Input = If<kOnGpu, Aligned, Ragged<uint8>>;
    return in_one_phase(group, call.windows(), [&](Window window) {
      copy_slices<Group::kRanks>(
          window.bytes, [&](int rank) { return peers.template input<Input>(rank, {0, call.receives[rank].bytes}, window); },
          [&](int rank) { return call.incoming(rank, window); });
    });
  }
};

}  // namespace allsum::collectives
