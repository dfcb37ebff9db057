// Threads that share a call's tasks. A model's products take less time than starting a thread, so the threads stay.
// OpenMP's would do, but they leave a forked child hanging.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <atomic>

#include "runtime/float_mode.cuh"

namespace allsum::segmented {

class Pool {
 public:
  // Call `task` once for each number below `tasks`. A caller that finds the pool in use works alone.
  template <class Task> static void run(int64 tasks, int64 threads, const Task& task) {
    Job job = {[](const void* task, int64 index) { (*static_cast<const Task*>(task))(index); }, &task, tasks, threads - 1};
    if (threads <= 1 || tasks <= 1) return job.work();
    Pool& pool = instance();
    if (pool.in_use_.exchange(true)) return job.work();
    pool.share(job);
    pool.in_use_ = false;
  }

 private:
  // A helper looks for the next call this often before it sleeps, which bridges the Python between two products.
  static constexpr int kPolls = 1000;

  struct Job {
    void (*run)(const void* task, int64 index);
    const void* task;
    int64 tasks, helpers;
    std::atomic<int64> next{0};

    void work() {
      IeeeScope scope;
      for (int64 index; (index = next++) < tasks;) run(task, index);
    }
  };

  static Pool& instance() {
    static Pool* pool = (pthread_atfork(nullptr, nullptr, [] { pool = new Pool; }), new Pool);
    return *pool;
  }

  // The caller never waits for a helper to wake, only for one that has taken the job.
  void share(Job& job) {
    while (started_ < job.helpers && start_helper()) ++started_;
    job_ = &job;
    pthread_mutex_lock(&mutex_);
    ++serial_;
    pthread_mutex_unlock(&mutex_);
    pthread_cond_broadcast(&posted_);
    job.work();
    job_ = nullptr;
    while (working_) sched_yield();
  }

  // It takes no signals, which are for Python's threads.
  bool start_helper() {
    sigset_t all, before;
    sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool started = !pthread_create(&thread, nullptr, [](void* pool) -> void* { static_cast<Pool*>(pool)->help(); }, this);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return started;
  }

  [[noreturn]] void help() {
    for (int64 number = numbered_++, seen = 0;;) {
      for (int poll = 0; poll < kPolls && serial_ == seen; ++poll) sched_yield();
      pthread_mutex_lock(&mutex_);
      while (serial_ == seen) pthread_cond_wait(&posted_, &mutex_);
      seen = serial_;
      pthread_mutex_unlock(&mutex_);
      ++working_;
      if (Job* job = job_; job && number < job->helpers) job->work();
      --working_;
    }
  }

  std::atomic<bool> in_use_{false};
  std::atomic<Job*> job_{nullptr};
  std::atomic<int64> serial_{0}, working_{0}, numbered_{0};
  int64 started_ = 0;
  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t posted_ = PTHREAD_COND_INITIALIZER;
};

}  // namespace allsum::segmented
