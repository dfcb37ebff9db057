// The `c10d::Backend` behind PyTorch's dispatcher, which before 2.14 only C++ can be. It deals with what belongs to
// PyTorch: streams, futures and the profiler. Every call then goes on to the `Group` of group.py.
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

#include "integrations/distributed/csrc/work.hpp"

namespace allsum {

using c10d::OpType;
using std::chrono::milliseconds;
using Handle = c10::intrusive_ptr<c10d::Work>;
using Lists = std::vector<Tensors>;
using Splits = std::vector<int64_t>;

constexpr char kName[] = "allsum";

// The title of a call in a profile. After the colon is the name of its function in Python.
#define TITLE(name) "allsum:" #name

struct Options : c10d::Backend::Options {
  explicit Options(milliseconds timeout) : c10d::Backend::Options(kName, timeout) {}
  virtual c10::intrusive_ptr<c10d::Backend::Options> clone() const { return c10::make_intrusive<Options>(*this); }
};

// A `ReduceOp` as its code, and the factor of PREMUL_SUM.
using Op = std::pair<int, std::variant<std::monostate, double, at::Tensor>>;

Op op_of(const c10d::ReduceOp& op) {
  auto* premultiplied = dynamic_cast<c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  if (!premultiplied) return {op.op_, {}};
  if (premultiplied->tensor_factor.defined()) return {op.op_, premultiplied->tensor_factor};
  return {op.op_, premultiplied->double_factor};
}

Tensors flat(const Lists& lists) {
  Tensors tensors;
  for (const Tensors& list : lists) tensors.insert(tensors.end(), list.begin(), list.end());
  return tensors;
}

bool is_dense(const at::Tensor& x) {
  return x.layout() == at::kStrided && !x.is_nested() && !x.key_set().has(c10::DispatchKey::Python) && x.numel();
}

int64_t elements(const Tensors& tensors) {
  int64_t count = 0;
  for (const at::Tensor& tensor : tensors) count += tensor.numel();
  return count;
}

// Methods with no `override` are those that PyTorch 2.14 added.
class Backend final : public c10d::Backend {
 public:
  explicit Backend(py::object group)
      : c10d::Backend(group.attr("rank").cast<int>(), group.attr("size").cast<int>()),
        all_reduce_(share(group.attr("all_reduce"))),
        group_(share(std::move(group))) {
    init();
  }

  const py::object& group() const { return *group_; }

  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    // This is the call whose host time shows, so a plain one skips the general checks and closures.
    bool is_plain = tensors.size() == 1 && is_dense(tensors[0]) && !options.reduceOp.supplement_;
    if (!is_plain || to_seconds(options.timeout) || extension_.count() || (options.asyncOp && !tensors[0].is_cuda())) {
      return collective(TITLE(all_reduce), OpType::ALLREDUCE, options, tensors, tensors, tensors, op_of(options.reduceOp));
    }
    return run(TITLE(all_reduce), OpType::ALLREDUCE, options.asyncOp, tensors, tensors, [&] {
      const at::Tensor& x = tensors[0];
      bool has_unit_axis = std::count(x.sizes().begin(), x.sizes().end(), 1);
      return (*all_reduce_)(has_unit_axis ? x.squeeze() : x, int(options.reduceOp.op_), x.is_cuda());
    });
  }

  Handle allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return collective(TITLE(all_reduce_coalesced), OpType::ALLREDUCE_COALESCED, options, tensors, tensors, tensors, op_of(options.reduceOp));
  }

  Handle allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override { return allreduce(tensors, options); }

  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return collective(TITLE(reduce), OpType::REDUCE, options, tensors, tensors, tensors, op_of(options.reduceOp), options.rootRank);
  }

  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return collective(TITLE(broadcast), OpType::BROADCAST, options, tensors, tensors, tensors, options.rootRank);
  }

  Handle allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return collective(TITLE(all_gather), OpType::ALLGATHER, options, inputs, flat(outputs), outputs, inputs);
  }

  Handle allgather_coalesced(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return collective(TITLE(all_gather_coalesced), OpType::ALLGATHER_COALESCED, options, inputs, flat(outputs), outputs, inputs);
  }

  Handle _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
    Tensors outputs{output}, inputs{input};
    return collective(TITLE(all_gather_single), OpType::_ALLGATHER_BASE, options, inputs, outputs, outputs, inputs);
  }

  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return collective(TITLE(all_gather_single), OpType::COALESCED, options, inputs, outputs, outputs, inputs);
  }

  Handle reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& options) override {
    return collective(TITLE(reduce_scatter), OpType::REDUCE_SCATTER, options, flat(inputs), outputs, outputs, inputs, op_of(options.reduceOp));
  }

  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input, const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output}, inputs{input};
    return collective(TITLE(reduce_scatter_single), OpType::_REDUCE_SCATTER_BASE, options, inputs, outputs, outputs, inputs, op_of(options.reduceOp));
  }

  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) override {
    return collective(TITLE(reduce_scatter_single), OpType::COALESCED, options, inputs, outputs, outputs, inputs, op_of(options.reduceOp));
  }

  Handle gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    return collective(TITLE(gather), OpType::GATHER, options, inputs, flat(outputs), outputs, inputs, options.rootRank);
  }

  virtual Handle gather_into_tensor(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) {
    return collective(TITLE(gather_single), OpType::GATHER, options, {input}, {output}, output, input, options.rootRank);
  }

  Handle scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    return collective(TITLE(scatter), OpType::SCATTER, options, flat(inputs), outputs, outputs, inputs, options.rootRank);
  }

  Handle alltoall_base(at::Tensor& output, at::Tensor& input, Splits& received, Splits& sent, const c10d::AllToAllOptions& options) override {
    return collective(TITLE(all_to_all_single), OpType::ALLTOALL_BASE, options, {input}, {output}, output, input, received, sent);
  }

  Handle alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return collective(TITLE(all_to_all), OpType::ALLTOALL, options, inputs, outputs, outputs, inputs);
  }

  Handle barrier(const c10d::BarrierOptions& options) override {
    return run(TITLE(barrier), OpType::BARRIER, options.asyncOp, {}, {}, [&] {
      return group_->attr("barrier")(options.asyncOp, seconds_for(options.timeout));
    });
  }

  // Every barrier names all the ranks that are missing.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*waitAllRanks*/) override {
    barrier({.timeout = options.timeout, .asyncOp = false});
  }

  Handle send(Tensors& tensors, int peer, int tag) override { return transfer(TITLE(send), OpType::SEND, tensors, peer, tag); }
  Handle recv(Tensors& tensors, int peer, int tag) override { return transfer(TITLE(recv), OpType::RECV, tensors, peer, tag); }
  Handle recvAnysource(Tensors& tensors, int tag) override { return transfer(TITLE(recv), OpType::RECVANYSOURCE, tensors, {}, tag); }

  bool supportsCoalescing() const override { return true; }

  void startCoalescing() override {
    InPython python;
    batch_.emplace();
    group_->attr("start_batch")();
  }

  Handle endCoalescing() override {
    InPython python;
    TORCH_CHECK(batch_, "this group is not coalescing calls");
    Batch batch = *std::exchange(batch_, std::nullopt);
    auto work = c10::make_intrusive<Work>(rank_, OpType::COALESCED, nullptr, Tensors(), std::move(batch.results), collectives_);
    work->stand_for(group_->attr("end_batch")(batch.works));
    return work;
  }

  bool supportsSplitting() const override { return true; }

  // PyTorch asks once for each kind of device, with the same store.
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<c10d::Backend::Options>& options) override {
    if (!std::count(ranks.begin(), ranks.end(), rank_)) return nullptr;
    if (latest_split_ && latest_split_->first.lock() == store) return latest_split_->second.lock();
    auto child = make_child("split", store, ranks, to_seconds(options->timeout));
    latest_split_.emplace(store, child);
    return child;
  }

  bool supportsShrinking() const override { return true; }

  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<c10d::Backend::Options>& options) override {
    constexpr int kAbort = 1;  // `dist.SHRINK_ABORT`
    return make_child("shrink", excluded, (flags & kAbort) != 0, options ? to_seconds(options->timeout) : std::nullopt);
  }

  void eagerConnectSingleDevice(at::Device device) override { tell("connect", device); }
  void setTimeout(milliseconds timeout) override { tell("set_timeout", timeout.count() / 1e3); }
  void abort() override { tell("abort"); }
  void shutdown() override { tell("shutdown"); }

  virtual void addEphemeralTimeout(const milliseconds& extension) { extension_ += extension; }

  c10d::ErrorType getError() override {
    InPython python;
    return group_->attr("error_type")().cast<c10d::ErrorType>();
  }

  c10::intrusive_ptr<c10d::Backend::Options> getBackendOptions() override {
    InPython python;
    auto options = c10::make_intrusive<allsum::Options>(milliseconds(std::llround(1e3 * timeout_seconds())));
    options->group_name = pg_uid_, options->group_desc = pg_desc_;
    options->global_ranks_in_group = group_->attr("world_ranks").cast<std::vector<uint64_t>>();
    return options;
  }

  const std::string getBackendName() const override { return kName; }
  void setSequenceNumberForGroup() override {}  // they start at 0 on every rank
  uint64_t getSequenceNumberForGroup() override { return collectives_; }

 private:
  struct Batch {
    std::vector<Handle> works;
    Tensors results;
  };

  static const char* name_in(const char* title) { return title + sizeof kName; }

  double timeout_seconds() const { return group_->attr("timeout_seconds").cast<double>(); }

  // Of the call that is being made, if that is not the group's.
  std::optional<double> seconds_for(milliseconds timeout) {
    std::optional<double> own = to_seconds(timeout), extension = to_seconds(std::exchange(extension_, {}));
    return extension ? (own ? *own : timeout_seconds()) + *extension : own;
  }

  template <class... Arguments> void tell(const char* method, const Arguments&... arguments) {
    InPython python;
    group_->attr(method)(arguments...);
  }

  template <class... Arguments> c10::intrusive_ptr<c10d::Backend> make_child(const char* method, const Arguments&... arguments) {
    InPython python;
    auto child = c10::make_intrusive<Backend>(group_->attr(method)(arguments...));
    if (std::optional<at::Device> device = getBoundDeviceId()) child->eagerConnectSingleDevice(*device);
    return child;
  }

  // `arguments` are those of the function in calls.py.
  template <class CallOptions, class... Arguments>
  Handle collective(const char* title, OpType type, const CallOptions& options, const Tensors& inputs, const Tensors& results,
                    const Arguments&... arguments) {
    return run(title, type, options.asyncOp, inputs, results, [&] {
      std::optional<c10::Device> gpu = gpu_of(inputs, results);
      py::object index = gpu ? py::cast(int(gpu->index())) : py::none();
      return group_->attr("collective")(name_in(title), py::make_tuple(arguments...), index, options.asyncOp && !gpu, seconds_for(options.timeout));
    });
  }

  Handle transfer(const char* title, OpType type, const Tensors& tensors, std::optional<int> peer, int tag) {
    return run(title, type, true, tensors, tensors, [&] { return group_->attr(name_in(title))(tensors, peer, tag); });
  }

  static std::optional<c10::Device> gpu_of(const Tensors& inputs, const Tensors& results) {
    const Tensors& any = inputs.empty() ? results : inputs;
    return !any.empty() && any[0].is_cuda() ? std::optional(any[0].device()) : std::nullopt;
  }

  // `call` returns a `Pending`, or None. To Python, a GPU collective is always a call on the current stream.
  Handle run(const char* title, OpType type, bool is_async, const Tensors& inputs, const Tensors& results,
             c10::function_ref<py::object()> call) {
    bool is_transfer = c10d::isP2POp(type), is_profiled = at::hasCallbacks();
    std::optional<c10::Device> gpu = gpu_of(inputs, results);
    InPython python;  // whose GIL guards this object
    c10::InferenceMode writes_any_tensor;  // whether it needs a gradient or was itself made for inference
    uint64_t& count = is_transfer ? transfers_ : collectives_;
    auto work = c10::make_intrusive<Work>(rank_, type, is_profiled ? title : nullptr, inputs, results, count + 1);
    auto described = [&] { return is_profiled ? call_described(title, work->getSequencenumber(), is_transfer, inputs, results, call) : call(); };
    try {
      if (gpu && is_async && !is_transfer) {
        if (!side_ || side_->stream.device() != *gpu) side_ = std::make_shared<SideStream>(*gpu);
        work->run_aside(side_, inputs, [&] { return described(), gpu_queue(); });
      } else {
        work->stand_for(described());
      }
    } catch (...) {
      work->end_span();
      if (std::exchange(batch_, std::nullopt)) group_->attr("drop_batch")();  // PyTorch will not end it
      throw;
    }
    ++count;
    work->end_span();
    if (batch_) {
      batch_->works.push_back(work);
      batch_->results.insert(batch_->results.end(), results.begin(), results.end());
    }
    return work;
  }

  // Inside the event from which trace analysers learn a collective's group and sizes.
  py::object call_described(const char* title, uint64_t number, bool is_transfer, const Tensors& inputs, const Tensors& results,
                            c10::function_ref<py::object()> call) {
    auto members = group_->attr("world_ranks").cast<std::vector<int>>();
    int stride = size_ > 1 ? members[1] - members[0] : 1;
    for (int rank = 2; rank < size_; ++rank) stride = members[rank] - members[rank - 1] == stride ? stride : -1;
    const Tensors& any = inputs.empty() ? results : inputs;
    RECORD_PARAM_COMMS(std::make_tuple(int64_t(number), is_transfer), std::make_tuple(pg_uid_, pg_desc_), rank_, name_in(title),
                       elements(inputs), elements(results), any.empty() ? at::kByte : any[0].scalar_type(), Splits(), Splits(),
                       members[0], stride, size_);
    return call();
  }

  const Shared& gpu_queue() { return gpu_queue_ ? gpu_queue_ : gpu_queue_ = share(group_->attr("gpu_queue")); }

  Shared all_reduce_, group_, gpu_queue_;
  std::shared_ptr<SideStream> side_;
  std::optional<Batch> batch_;
  std::optional<std::pair<c10::weak_intrusive_ptr<c10d::Store>, c10::weak_intrusive_ptr<c10d::Backend>>> latest_split_;
  uint64_t collectives_ = 0, transfers_ = 0;
  milliseconds extension_{};
};

// PyTorch's own class calls every other backend than its own "custom", and before 2.14 denies it sequence numbers.
// Python is not told of this one, and so takes it for a plain `ProcessGroup`, as `batch_isend_irecv` demands.
struct NamedGroup final : c10d::ProcessGroup {
  using ProcessGroup::ProcessGroup;
  const std::string getBackendName() const override { return kName; }
  uint64_t getSequenceNumberForGroup() override { return getDefaultBackend()->getSequenceNumberForGroup(); }
};

}  // namespace allsum

PYBIND11_MODULE(allsum_backend, module) {
  using namespace allsum;
  InPython::set_eval_frame = py::object(py::module_::import("torch._C._dynamo.eval_frame").attr("set_eval_frame")).release();

  module.def("named_group", [](const c10::intrusive_ptr<c10d::Store>& store, int rank, int size) {
    return c10::intrusive_ptr<c10d::ProcessGroup>(c10::make_intrusive<NamedGroup>(store, rank, size));
  });

  py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(module, "Options")
      .def("__copy__", &Options::clone)
      .def("__deepcopy__", [](const Options& options, py::handle) { return options.clone(); });

  py::class_<Work, c10d::Work, c10::intrusive_ptr<Work>>(module, "Work").def("exception", [](const Work& work) {
    InPython python;
    return work.error();
  });

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init<py::object>())
      .def_property_readonly("group", &Backend::group)
      .def_property_readonly("options", &Backend::getBackendOptions)
      .def("get_error", &Backend::getError)
      .def("_set_default_timeout", [](py::handle self, py::handle timeout) { self.attr("set_timeout")(timeout); })
      .def("perform_nocolor_split", [](const Backend&, py::handle) {})  // ranks outside a new group have no part in it
      // PyTorch's own allocator will do for a pool.
      .def_property_readonly("mem_allocator", [](const Backend&) { return py::none(); })
      .def("register_mem_pool", [](const Backend& self, py::handle pool, bool) { self.group().attr("register_pool")(pool); },
           py::arg("pool"), py::arg("symm") = false)
      .def("deregister_mem_pool", [](const Backend& self, py::handle pool) { self.group().attr("unregister_pool")(pool); });
}
