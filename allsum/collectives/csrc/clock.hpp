// The clock that kernels time their waits by. A GPU's own runs on while its process is suspended, and Python's threads
// stand still while another holds the GIL. So a thread of C++ keeps it, for as long as any kernel may look.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <thread>

#include "collectives/algorithms/device/parameters.cuh"
#include "runtime/csrc/python.hpp"

namespace allsum::collectives {

using namespace python;

class Clock {
 public:
  static Ref attach(Arguments arguments) {
    Status* status = to_pointer<Status>(arguments[0]);
    status->handler_raised = handler_raised;
    Clock& clock = *instance();
    std::lock_guard lock(clock.mutex_);
    status->clock_ns = clock.time_ns_;
    clock.statuses_.push_back(status);
    if (!std::exchange(clock.running_, true)) std::thread(&Clock::run, &clock).detach();
    return Py_None;
  }

  static Ref detach(Arguments arguments) {
    Status* status = to_pointer<Status>(arguments[0]);
    Clock& clock = *instance();
    std::lock_guard lock(clock.mutex_);
    clock.statuses_.erase(std::remove(clock.statuses_.begin(), clock.statuses_.end(), status), clock.statuses_.end());
    return Py_None;
  }

 private:
  static constexpr std::chrono::nanoseconds kTick = std::chrono::milliseconds(20);
  static constexpr std::chrono::nanoseconds kLongestTick = std::chrono::milliseconds(250);  // a longer one was suspended

  // A forked child has no such thread, and may have inherited the mutex locked.
  static Clock*& instance() {
    static Clock* clock = (pthread_atfork(nullptr, nullptr, [] { instance() = new Clock; }), new Clock);
    return clock;
  }

  // If one raises, its exception stays set and surfaces when the call returns.
  static bool handler_raised() {
    PyGILState_STATE gil = PyGILState_Ensure();
    bool raised = PyErr_CheckSignals() != 0;
    PyGILState_Release(gil);
    return raised;
  }

  void run() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    pthread_setname_np(pthread_self(), "allsum-clock");
    for (auto last = std::chrono::steady_clock::now();;) {
      std::this_thread::sleep_for(kTick);
      auto now = std::chrono::steady_clock::now();
      std::lock_guard lock(mutex_);
      if (!(running_ = !statuses_.empty())) return;
      time_ns_ += std::min(now - std::exchange(last, now), kLongestTick).count();
      for (Status* status : statuses_) __atomic_store_n(&status->clock_ns, time_ns_, __ATOMIC_RELAXED);
    }
  }

  std::mutex mutex_;
  std::vector<Status*> statuses_;
  uint64 time_ns_ = 1;  // to a kernel, 0 is no time
  bool running_ = false;
};

}  // namespace allsum::collectives
