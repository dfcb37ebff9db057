// The handle of a call. It has ended, or it is on a side stream, or it stands for a `Pending` of work.py.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "integrations/distributed/csrc/interpreter.hpp"

namespace allsum {

using Tensors = std::vector<at::Tensor>;

// Where a group's asynchronous GPU collectives run. With priority, their few blocks need not queue behind the whole
// grid of a kernel that they should overlap.
class SideStream {
 public:
  explicit SideStream(c10::Device device)
      : driver(device.type()), stream(driver.getStreamFromGlobalPool(device, /*isHighPriority=*/true)) {}

  c10::Stream current() const { return driver.getStream(stream.device()); }

  c10::Event take_event() {
    std::lock_guard lock(mutex_);
    if (spare_events_.empty()) return c10::Event(stream.device_type());
    c10::Event event = std::move(spare_events_.back());
    spare_events_.pop_back();
    return event;
  }

  void give_back(c10::Event event) {
    std::lock_guard lock(mutex_);
    spare_events_.push_back(std::move(event));
  }

  const c10::impl::VirtualGuardImpl driver;
  const c10::Stream stream;

 private:
  std::mutex mutex_;
  std::vector<c10::Event> spare_events_;
};

class Work final : public c10d::Work {
 public:
  // With a `title`, a profiler shows a span from now to `end_span`.
  Work(int rank, c10d::OpType type, const char* title, const Tensors& inputs, Tensors results, uint64_t number)
      : c10d::Work(rank, type, title, title ? std::optional(inputs) : std::nullopt), results_(std::move(results)), number_(number) {}

  ~Work() override {
    if (event_) side_->give_back(std::move(*event_));
  }

  // Run `enqueue` on the side stream, after all that is on the current one. `queue` is the `GpuQueue` of queues.py.
  template <class Enqueue> void run_aside(std::shared_ptr<SideStream> side, const Tensors& inputs, Enqueue enqueue) {
    side_ = std::move(side), event_ = side_->take_event();
    event_->record(side_->current());
    event_->block(side_->stream);
    {
      c10::StreamGuard guard(side_->stream);
      queue_ = enqueue();
    }
    event_->record(side_->stream);
    for (const Tensors* tensors : {&inputs, &std::as_const(results_)}) {
      for (const at::Tensor& tensor : *tensors) {
        if (tensor.has_storage()) side_->driver.recordDataPtrOnStream(tensor.storage().data_ptr(), side_->stream);
      }
    }
  }

  void stand_for(py::object pending) {
    if (!pending.is_none()) pending_ = share(std::move(pending));
  }

  // A call on the host has its span until it ends, and one on a GPU until it is launched.
  void end_span() {
    if (!recordFunctionEndCallback_) return;
    auto end = std::exchange(recordFunctionEndCallback_, nullptr);
    if (!pending_ || is_on_gpu()) return end();
    InPython python;
    pending_->attr("when_done")(py::cpp_function([end](py::handle) { end(); }), false);
  }

  // As with NCCL, a GPU call holds up the current stream, and the host only with a `timeout`.
  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override {
    if (event_) event_->block(side_->current());
    if (pending_) {
      InPython python;
      pending_->attr("wait")(to_seconds(timeout));
    } else if (event_ && to_seconds(timeout)) {
      InPython python;
      queue_->attr("wait")(py::cpp_function([this] { return event_->query(); }), to_seconds(timeout));
    }
    if (c10d::allow_inflight_collective_as_graph_input()) c10d::unregister_work(c10::intrusive_ptr<Work>::reclaim_copy(this));
    return true;
  }

  void synchronize() override { wait(); }
  void blockCurrentStream() override { wait(); }
  uint64_t getSequencenumber() const override { return number_; }

  bool isCompleted() override {
    if (!pending_) return !event_ || event_->query();
    InPython python;
    return pending_->attr("is_completed")().cast<bool>();
  }

  // What is known so far, or None. The caller is `InPython`.
  py::object error() const { return pending_ || queue_ ? (pending_ ? pending_ : queue_)->attr("exception")() : py::none(); }

  std::exception_ptr exception() const override {
    InPython python;
    py::object found = error();
    if (found.is_none()) return nullptr;
    py::set_error(py::type::handle_of(found), found);
    return std::make_exception_ptr(py::error_already_set());
  }

  bool isSuccess() const override { return !exception(); }

  Tensors result() override {
    if (std::exception_ptr found = exception()) std::rethrow_exception(found);
    return results_;
  }

  int sourceRank() const override {
    TORCH_CHECK(opType_ == c10d::OpType::RECV || opType_ == c10d::OpType::RECVANYSOURCE, "only a receive has a source rank");
    InPython python;
    return pending_->attr("peer").cast<int>();
  }

  // A future of GPU tensors is complete at once. Whoever waits for it waits for the stream that was current then.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    std::vector<c10::Device> devices;
    if (is_on_gpu()) devices.push_back(results_[0].device());
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
    if (!pending_) {
      c10::OptionalStreamGuard guard(side_ ? std::optional(side_->stream) : std::nullopt);
      future->markCompleted(results_);
      return future;
    }
    auto settle = [future, results = results_](std::optional<std::string> failure) {
      py::gil_scoped_release no_gil;
      failure ? future->setError(std::make_exception_ptr(std::runtime_error(*failure))) : future->markCompleted(results);
    };
    InPython python;
    pending_->attr("when_done")(py::cpp_function(settle), true);
    return future;
  }

 private:
  bool is_on_gpu() const { return !results_.empty() && results_[0].is_cuda(); }

  Tensors results_;
  uint64_t number_;
  Shared pending_, queue_;
  std::shared_ptr<SideStream> side_;
  std::optional<c10::Event> event_;
};

}  // namespace allsum
