// How persistent blocks share the work. Each takes a ticket shortly before it runs out, so a block that starts late, as
// when another kernel holds its multiprocessor, delays nothing. The first `yielding` blocks end after one ticket, and
// spare ones take their place, so an urgent kernel that came just too late need not wait for all of this one.
#pragma once

#include "kernels/attention/runs.cuh"
#include "kernels/tiles/hopper/pipeline.cuh"

namespace allsum::attention::hopper {

// Finding work takes divisions, and a search if it is packed, so one warp posts it for all the others.
struct WorkBoard {
  static constexpr int kSlots = 4;
  uint32 address;
  uint32 count = 0;

  DEVICE void create(int reading_warps) const {
    ring(0).create(1, reading_warps);
    wanted().create(1);
  }

  // Once for each work, the warp that runs furthest ahead asks for the next.
  DEVICE void ask(bool now) const { wanted().arrive(now && lane() == 0); }
  DEVICE void wait_until_asked() const { wanted().wait((count + 1) % 2); }

  DEVICE void post(const ForwardWork& work) {
    const Ring<kSlots> own = ring(count);
    own.empty().wait(own.parity ^ 1);
    if (lane() == 0) slot(count) = work;
    own.full().arrive(lane() == 0);
    ++count;
  }

  DEVICE const ForwardWork& take() {
    ring(count).wait_until_full();
    return slot(count++);
  }
  // Of the works that this warp has taken, the last one has an `age` of 0.
  DEVICE const ForwardWork& taken(int age) const { return slot(count - 1 - age); }
  DEVICE void release(int age) const {
    __syncwarp();
    ring(count - 1 - age).release();
  }

  // Calls `visit(work)` for each that is posted.
  template <class Visit> DEVICE void each(Visit visit) {
    ROLLED for (; uniform(take().exists); release(0)) visit(taken(0));
  }

 private:
  DEVICE Ring<kSlots> ring(uint32 index) const { return {address, index % kSlots, index / kSlots % 2}; }
  DEVICE Barrier wanted() const { return {address + Ring<kSlots>::kBytes}; }
  DEVICE ForwardWork& slot(uint32 index) const {
    return shared_at<ForwardWork>(wanted().address + 2 * Barrier::kBytes + index % kSlots * sizeof(ForwardWork));
  }
};

// Under a causal mask the first `pairs` tickets each stand for two works, from the two ends of a section. Those are the
// longest and the shortest left, so all pairs take the same time. What is left after them must be short, so the last
// `sparing` sections keep their `spared` shortest for the end. This gives the work at each place of that order.
DEVICE uint32 work_at(const Schedule& schedule, uint32 count, uint32 place) {
  const uint32 per_section = schedule.tiles * schedule.section;
  const uint32 first_sparing = divide_up(count, per_section) - schedule.sparing;
  auto end_of = [&](uint32 section) { return min((section + 1) * per_section, count); };
  if (const uint32 from_end = count - 1 - place; from_end < schedule.spared * schedule.sparing) {
    return end_of(first_sparing + from_end % schedule.sparing) - 1 - from_end / schedule.sparing;
  }
  const uint32 spared = place < first_sparing * per_section ? 0 : schedule.spared;
  const uint32 even_place = place - first_sparing * spared;  // as if the sections before had spared as much
  const uint32 section = even_place / (per_section - spared), within = even_place % (per_section - spared);
  return within % 2 ? end_of(section) - spared - 1 - within / 2 : section * per_section + within / 2;
}

template <class O> DEVICE ForwardWork find_own_work(const Call& call, uint32 index) {
  Work found = find_work<O, Axis::queries, O::kQueries>(call, index);
  if constexpr (O::kGroups > 2) {
    // Groups that the sequence leaves over idle in its first tile, which a causal mask makes the shortest.
    const int groups = divide_up(found.sequence.queries, kGroupRows);
    found.first -= (O::kGroups - 1 - (groups - 1) % O::kGroups) * kGroupRows;
  }
  ForwardWork work = with_keys<O>(call, found);
  if constexpr (O::kSplit) {
    work.exists &= work.tiles.size() > 0;
  } else if (work.exists) {
    // Queries that see nothing get one tile past the last key, which loads as zeros, so that every work has a step.
    const int past = divide_up(work.sequence.keys, O::kKeys);
    if (!work.tiles.size()) work.tiles = {past, past + 1};
    if constexpr (O::kPageSize > 0) work.sequence.is_broken |= any_lane(lacks_a_page<O, 32>(call, work.sequence));
  }
  return work;
}

// The first warp posts this block's works, and calls `on_posted(work)` after each.
template <class O, class Visit> DEVICE void deal(const Call& call, WorkBoard& board, Visit on_posted) {
  const int pairs = O::kPacked || O::kSplit ? 0 : call.schedule.pairs;
  ROLLED for (uint32 turn = blockIdx.x, place = 0;;) {
    board.wait_until_asked();
    if (turn != blockIdx.x && int(place) < 2 * pairs && place % 2 == 0) {
      ++place;
    } else if (turn != blockIdx.x && blockIdx.x < call.schedule.yielding) {
      break;
    } else {
      const uint32 ticket = !call.tickets ? turn : uniform(lane() == 0 ? atomicAdd(call.tickets, 1) : 0);
      place = ticket + min(ticket, uint32(pairs)), turn += gridDim.x;
    }
    const uint32 count = work_count(schedule_of<O>(call));
    if (place >= count) break;
    const ForwardWork work = find_own_work<O>(call, pairs ? work_at(call.schedule, count, place) : place);
    if (!work.exists) continue;
    board.post(work);
    __syncwarp();
    on_posted(board.taken(0));
  }
  board.post({});
}

// Comes before a kernel that takes tickets.
template <class O> __global__ void clear_tickets(uint32* tickets) {
  wait_for_previous_kernel();
  *tickets = 0;
}

}  // namespace allsum::attention::hopper
