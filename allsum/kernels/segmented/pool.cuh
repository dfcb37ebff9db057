// Threads that share a call's tasks. A model's products take less time than starting a thread, so the threads stay.
// OpenMP's would do, but they leave a forked child hanging.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>

#include <algorithm>
#include <atomic>

#include "runtime/float_mode.cuh"

namespace allsum::segmented {

class Pool {
 public:
  // Call `task` once for each number below `tasks`. A caller that finds the pool in use works alone.
  template <class Task> static void run(int64 tasks, int64 threads, const Task& task) {
    Job job = {[](const void* task, int64 index) { (*static_cast<const Task*>(task))(index); }, &task, tasks};
    if (threads <= 1 || tasks <= 1) return job.work();
    Pool& pool = instance();
    if (pool.in_use_.exchange(true)) return job.work();
    pool.share(job, std::min({tasks, threads, kMostThreads}) - 1);
    pool.in_use_ = false;
  }

 private:
  // A helper looks for the next call this often before it sleeps, which bridges the Python between two products.
  static constexpr int kPolls = 1000;
  static constexpr int64 kMostThreads = 256;

  struct Job {
    void (*run)(const void* task, int64 index);
    const void* task;
    int64 tasks;
    std::atomic<int64> next{0};

    void work() {
      IeeeScope scope;
      for (int64 index; (index = next++) < tasks;) run(task, index);
    }
  };

  struct alignas(64) Helper {
    Pool* pool;
    sem_t wanted;
  };

  static Pool& instance() {
    static Pool* pool = (pthread_atfork(nullptr, nullptr, [] { pool = new Pool; }), new Pool);
    return *pool;
  }

  // The caller never waits for a helper to wake, only for one that has taken the job.
  void share(Job& job, int64 helpers) {
    while (started_ < helpers && start(helpers_[started_])) ++started_;
    job_ = &job;
    for (int64 i = 0; i < std::min(helpers, started_); ++i) sem_post(&helpers_[i].wanted);
    job.work();
    job_ = nullptr;
    while (working_) sched_yield();
  }

  // A helper takes no signals, which are for Python's threads.
  bool start(Helper& helper) {
    helper.pool = this, sem_init(&helper.wanted, 0, 0);
    sigset_t all, before;
    sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool started = !pthread_create(&thread, nullptr, help, &helper);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return started;
  }

  static void* help(void* helper) {
    for (auto& [pool, wanted] = *static_cast<Helper*>(helper);;) {
      for (int polls = 0; polls < kPolls ? sem_trywait(&wanted) : sem_wait(&wanted); ++polls) sched_yield();
      ++pool->working_;
      if (Job* job = pool->job_) job->work();
      --pool->working_;
    }
  }

  std::atomic<bool> in_use_{false};
  std::atomic<Job*> job_{nullptr};
  std::atomic<int64> working_{0};
  int64 started_ = 0;
  Helper helpers_[kMostThreads - 1];
};

}  // namespace allsum::segmented
