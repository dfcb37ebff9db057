// Whether peers can address an array, and where. memory/segments.py describes the segments.
#pragma once

#include <algorithm>

#include "collectives/algorithms/device/parameters.cuh"
#include "runtime/csrc/arrays.hpp"
#include "runtime/csrc/cuda.hpp"

namespace allsum::collectives {

using namespace python;

enum Access { kPrivate, kReadable, kWritable };

struct Sharing {
  Access access;
  Segment segment;
};

class Segments {
 public:
  Segments() = default;

  explicit Segments(PyObject* python) {
    for_items(python, [&](PyObject* segment) { entries_.emplace_back(segment); });
    std::sort(entries_.begin(), entries_.end(), [](const Entry& a, const Entry& b) { return a.low < b.low; });
    char* reach = nullptr;
    for (Entry& entry : entries_) entry.reach = reach = std::max(reach, entry.high);
  }

  Sharing find(const runtime::Header& header) const {
    if (entries_.empty()) return {};
    auto [low, high] = header.bounds();
    auto entry = std::upper_bound(entries_.begin(), entries_.end(), low, [](char* at, const Entry& each) { return at < each.low; });
    while (entry != entries_.begin() && (--entry)->reach >= high) {
      if (entry->high >= high && entry->is_intact(low, high)) return {entry->access, {entry->table, entry->low}};
    }
    return {};
  }

 private:
  struct Allocation {
    char *low, *high;
    uint64 id;
  };

  struct Entry {
    char *low, *high, *reach;  // the last is the highest end so far, since segments may overlap
    const uint64* table;
    Access access;
    std::vector<Allocation> allocations;

    explicit Entry(PyObject* python) {
      low = to_pointer<char>(attribute(python, NAME("low"))), high = to_pointer<char>(attribute(python, NAME("high")));
      table = to_pointer<uint64>(attribute(python, NAME("table")));
      access = Access(to_unsigned(attribute(python, NAME("access"))));
      for_items(attribute(python, NAME("allocations")), [&](PyObject* each) {
        allocations.push_back({to_pointer<char>(item(each, 0)), to_pointer<char>(item(each, 1)), to_unsigned(item(each, 2))});
      });
    }

    // A tensor can lose its memory while it lives, and other memory may take the address. Peers would read the old.
    bool is_intact(char* from, char* to) const {
      return std::all_of(allocations.begin(), allocations.end(), [&](const Allocation& each) {
        return each.high <= from || each.low >= to || runtime::allocation_id(each.low) == each.id;
      });
    }
  };

  std::vector<Entry> entries_;
};

}  // namespace allsum::collectives
