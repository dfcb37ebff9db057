// The host's notes of traced calls. They go into a ring that the launcher reads, so a rank formats and writes nothing.
#pragma once

#include <time.h>

#include <map>
#include <tuple>

#include "collectives/algorithms/device/parameters.cuh"
#include "runtime/csrc/python.hpp"

namespace allsum::collectives {

using namespace python;

// What is said of a call in the totals and in a trace.
struct Summary {
  PyObject *operation, *algorithm;  // the first is interned
  uint64 bytes;
  bool captured;

  static Ref operation_of(PyObject* description) {
    static Ref& function = *new Ref;
    if (!function) function = imported("allsum.collectives.health.stats", NAME("operation_of"));
    return call(function, description);
  }
};

// launch/trace_rings.py mirrors it.
struct CallNote {
  uint64 number, bytes, thread;
  uint32 label, captured;
  Timing timing;
};

class Tracer {
 public:
  Tracer(Arguments arguments)
      : notes_(to_pointer<CallNote>(arguments[0])), mask_(to_unsigned(arguments[1]) - 1), on_gpu_(to_pointer<Trace>(arguments[2])), make_label_(arguments[3]) {}

  Trace* on_gpu() const { return on_gpu_; }

  // A kernel on the host adds its waits to the call's own note.
  Trace* on_host(uint64 serial, Trace& trace) const {
    Timing* noted = timing(serial);
    return noted ? &(trace = {noted, 0, 0, noted->waited_ns}) : nullptr;
  }

  // The number for all that the calls of one line have in common. Making one runs Python.
  uint32 label(const Summary& summary, PyObject* transport, PyObject* code, PyObject* instruction) {
    constexpr size_t kMostLabels = 4096;
    LabelKey key = {code, code ? to_signed(instruction) : 0, summary.operation, summary.algorithm, transport};
    if (auto found = labels_.find(key); found != labels_.end()) return found->second.first;
    Ref fields = tuple(summary.operation, summary.algorithm, transport, code ? tuple(code, instruction) : Ref(Py_None));
    uint32 label = to_unsigned(call(make_label_, fields));
    if (labels_.size() >= kMostLabels) labels_.clear();
    labels_[key] = {label, fields};  // which keeps the addresses of the key from being used again
    return label;
  }

  void start(uint64 serial, uint64 number, uint32 label, const Summary& summary) {
    CallNote& note = notes_[serial & mask_];
    note = {number, summary.bytes, PyThread_get_thread_ident(), label, summary.captured, {0, 0, 0, now_ns(), serial, 0}};
    __atomic_store_n(&note.timing.count, serial, __ATOMIC_RELEASE);
  }

  // Null once the ring has come round.
  Timing* timing(uint64 serial) const {
    Timing& timing = notes_[serial & mask_].timing;
    return serial && timing.serial == serial ? &timing : nullptr;
  }

  void end(uint64 serial) const {
    if (Timing* ended = timing(serial)) __atomic_store_n(&ended->end_ns, now_ns(), __ATOMIC_RELEASE);
  }

 private:
  using LabelKey = std::tuple<PyObject*, int64, PyObject*, PyObject*, PyObject*>;

  static uint64 now_ns() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * uint64(1'000'000'000) + time.tv_nsec;
  }

  CallNote* notes_;
  uint64 mask_;
  Trace* on_gpu_;
  Ref make_label_;
  std::map<LabelKey, std::pair<uint32, Ref>> labels_;
};

}  // namespace allsum::collectives
