// The path of every call on arrays: read their headers, find the plan, note the call, and launch. plan.py describes
// what a plan holds, and makes one when none is found.
#pragma once

#include <memory>
#include <numeric>

#include "collectives/csrc/calls.hpp"
#include "collectives/csrc/parameters.hpp"
#include "collectives/csrc/segments.hpp"
#include "runtime/csrc/arrays.hpp"
#include "runtime/csrc/cuda.hpp"

namespace allsum::collectives {

using runtime::Handle, runtime::Header, runtime::Key;

// One array of a call, or None.
struct Argument {
  Argument() {}

  Ref array;
  Header header;
  Sharing sharing;
  Ref table_for;  // of an input that a capture may share

  bool is_absent() const { return array == Py_None; }
};

// `AnyLength` of plan.py.
struct AnyLength {
  uint64 least_bytes, most_bytes;
  int64 splits, joins;
  SignatureHead head;

  explicit AnyLength(PyObject* python) {
    least_bytes = to_unsigned(attribute(python, NAME("least_bytes")));
    most_bytes = to_unsigned(attribute(python, NAME("most_bytes")));
    splits = to_signed(attribute(python, NAME("splits"))), joins = to_signed(attribute(python, NAME("joins")));
    Ref fields = attribute(python, NAME("signature_head"));
    head = {to_unsigned(item(fields, 0)), int(to_signed(item(fields, 1)))};
  }

  int64 result_rows(const Header& x) const { return x.shape[0] / splits * joins; }

  bool is_result_of(const Header& x, const Header& out) const {
    return out.axes == x.axes && out.shape[0] == result_rows(x) && std::equal(x.shape + 1, x.shape + x.axes, out.shape + 1);
  }
};

// `Kernel` of plan.py.
struct Kernel {
  std::vector<uint64> parameters;  // words, for their alignment
  uint32 blocks;
  std::vector<std::pair<size_t, size_t>> addresses;  // an offset in the parameters, and the argument whose address it takes
  size_t place_at, extent_at, spans_at;
  std::optional<Sizing> sizing;
  void (*host_function)(const void*) = nullptr;
  Ref launch, order, enqueue, withdraw;

  explicit Kernel(PyObject* python) {
    Ref packed = attribute(python, NAME("packed"));
    Ref bytes = attribute(packed, NAME("parameters"));
    parameters.resize(divide_up(to_bytes(bytes).size(), sizeof(uint64)));
    std::memcpy(parameters.data(), to_bytes(bytes).data(), to_bytes(bytes).size());
    blocks = to_unsigned(attribute(packed, NAME("blocks")));
    for_items(attribute(packed, NAME("addresses")), [&](PyObject* pair) {
      addresses.emplace_back(to_unsigned(item(pair, 0)), to_unsigned(item(pair, 1)));
    });
    place_at = to_unsigned(attribute(packed, NAME("place_at")));
    extent_at = to_unsigned(attribute(packed, NAME("extent_at")));
    spans_at = to_unsigned(attribute(packed, NAME("spans_at")));
    if (Ref described = optional(packed, NAME("sizing"))) sizing.emplace(described);
    if (Ref address = optional(python, NAME("host_function"))) host_function = reinterpret_cast<void (*)(const void*)>(to_pointer(address));
    launch = optional(python, NAME("launch")), order = optional(python, NAME("order"));
    enqueue = optional(python, NAME("enqueue")), withdraw = optional(python, NAME("withdraw"));
  }
};

// `Plan` of plan.py.
struct Plan {
  Ref python, transport, algorithm, description, operation, current_stream, run, steps, then, allocate;
  std::optional<runtime::Constructor> constructor;
  Resources resources;
  bool collective;
  size_t inputs;
  std::vector<int64> outputs;
  std::vector<std::pair<size_t, Ref>> missing;  // an argument to allocate, and its shape
  std::optional<Kernel> kernel;
  std::vector<Kernel> earlier_kernels;
  std::optional<AnyLength> any_length;
  uint64 grain_bytes = 0;  // of the lengths that its kernel was chosen for

  explicit Plan(PyObject* described) : python(described) {
    transport = attribute(python, NAME("transport")), description = optional(python, NAME("description"));
    algorithm = attribute(python, NAME("algorithm")), inputs = to_unsigned(attribute(python, NAME("inputs")));
    if (description) operation = Summary::operation_of(description);
    current_stream = optional(python, NAME("current_stream"));
    run = optional(python, NAME("run")), steps = optional(python, NAME("steps")), then = optional(python, NAME("then"));
    allocate = optional(python, NAME("allocate"));
    if (Ref each = optional(python, NAME("constructor"))) constructor.emplace(each);
    resources = to_numbers(attribute(python, NAME("resources")));
    collective = is_true(attribute(python, NAME("collective")));
    outputs = to_numbers(attribute(python, NAME("outputs")));
    for_items(attribute(python, NAME("missing")), [&](PyObject* pair) { missing.emplace_back(to_unsigned(item(pair, 0)), item(pair, 1)); });
    if (Ref each = optional(python, NAME("kernel"))) kernel.emplace(each);
    for_items(attribute(python, NAME("earlier_kernels")), [&](PyObject* each) { earlier_kernels.emplace_back(each); });
    if (Ref each = optional(python, NAME("any_length"))) any_length.emplace(each);
  }
};

// One call, from its arguments to its launch.
class Invocation {
 public:
  Invocation(Calls& calls, PyObject* stream, size_t count) : calls_(calls), stream_(stream), count_(count) {
    if (count > std::size(few_)) many_ = std::make_unique<Argument[]>(count);
  }

  size_t size() const { return count_; }
  Argument& operator[](size_t index) {
    if (index >= count_) raise(PyExc_IndexError, "a plan names an array that its call lacks");
    return (many_ ? many_.get() : few_)[index];
  }

  // Whether a plan for any length serves these arrays. If so, `signature_` is the call's.
  bool fits(const Plan& plan) {
    const AnyLength& rule = *plan.any_length;
    const Header& x = (*this)[0].header;
    uint64 bytes = x.contiguous_bytes();
    if (bytes < rule.least_bytes || bytes > rule.most_bytes || x.shape[0] % rule.splits) return false;
    if (!plan.kernel) return true;
    if (plan.kernel->sizing->grain_bytes(bytes) != plan.grain_bytes) return false;
    if (!plan.outputs.empty() && !rule.is_result_of(x, (*this)[1].header)) return false;
    return (signature_ = rule.head.with(x.axes, x.shape, x.axes)).has_value();
  }

  // Returns whether it has filled in the header too.
  bool allocate(const Plan& plan, PyObject* shape, Argument& out) {
    const Header& x = (*this)[0].header;
    bool is_quick = stream_ == Py_None && plan.constructor->is_usable();
    Header& header = out.header;
    if (plan.any_length) {
      header.axes = x.axes, std::copy_n(x.shape, x.axes, header.shape), header.shape[0] = plan.any_length->result_rows(x);
    } else {
      header.axes = checked(PyTuple_Size(shape));
      for (int axis = 0; axis < header.axes; ++axis) header.shape[axis] = to_signed(item(shape, axis));
    }
    Ref lengths = tuple_of(header.axes, [&](size_t axis) { return number(header.shape[axis]); });
    if (!is_quick) return out.array = call(plan.allocate, lengths, stream_), false;
    out.array = plan.constructor->make(lengths, header);
    return plan.any_length && runtime::Arrays::instance().read_new(out.array, x, header);
  }

  void set_stream(PyObject* stream) { stream_ = stream; }

  void run(const Plan& plan, bool has_turn = false) {
    Ref handle = plan.current_stream ? runtime::stream_handle(stream_, plan.current_stream) : Ref(Py_None);
    bool capturing = plan.current_stream && runtime::is_capturing(to_pointer(handle));
    {
      std::optional<Calls::Claim> claim;
      if (!has_turn) claim.emplace(calls_, plan.resources);
      if (plan.steps) return void(results_ = call(plan.steps, handle, arrays()));
      PyObject* description = signature_ ? nullptr : static_cast<PyObject*>(plan.description);
      uint64 serial = 0, *replays = nullptr;
      if (plan.description) {
        Summary summary = {plan.operation, plan.algorithm, calls_.is_counting() ? input_bytes(plan) : 0, capturing};
        serial = calls_.enter(plan.transport, description, signature_.value_or(Signature{}), plan.collective, summary);
        if (capturing) replays = calls_.count_replays(summary, handle, plan.kernel.has_value());
      }
      for (const Kernel& kernel : plan.earlier_kernels) launch(kernel, serial, handle, capturing);
      plan.kernel ? launch(*plan.kernel, serial, handle, capturing, replays) : void(call(plan.run, handle));
    }
    if (plan.then) call(plan.then, stream_, arrays());
  }

  // Part of a call that has the turn, and has been noted as `serial`. The stream is a handle, or None on the host.
  void run_step(const Plan& plan, uint64 serial, uint64* replays) {
    bool capturing = stream_ != Py_None && runtime::is_capturing(to_pointer(stream_));
    plan.kernel ? launch(*plan.kernel, serial, stream_, capturing, replays) : void(call(plan.run, Ref(stream_)));
  }

  Ref arrays() {
    return tuple_of(count_, [&](size_t i) { return (*this)[i].array; });
  }

  Ref results(const Plan& plan) {
    if (results_) return results_;
    auto output = [&](size_t i) { return (*this)[plan.outputs[i]].array; };
    return plan.outputs.empty() ? Ref(Py_None) : plan.outputs.size() == 1 ? output(0) : tuple_of(plan.outputs.size(), output);
  }

 private:
  // A point-to-point call has all of its arrays counted, and a call with no input its output.
  uint64 input_bytes(const Plan& plan) {
    uint64 total = 0;
    for (size_t i = 0, wanted = plan.collective ? plan.inputs : count_; i < count_ && wanted; ++i) {
      if ((*this)[i].is_absent()) continue;
      const Header& header = (*this)[i].header;
      total += std::accumulate(header.shape, header.shape + header.axes, header.itemsize, std::multiplies()), --wanted;
    }
    return total;
  }

  void launch(const Kernel& kernel, uint64 serial, PyObject* stream, bool capturing, uint64* replays = nullptr) {
    size_t size = kernel.parameters.size() * sizeof(uint64);
    char* parameters = static_cast<char*>(std::memcpy(alloca(size), kernel.parameters.data(), size));
    uint32 blocks = count_ ? fill(kernel, parameters, capturing) : kernel.blocks;
    Place& place = *reinterpret_cast<Place*>(parameters + kernel.place_at);
    place.serial = serial, place.replays = replays;
    Trace on_host;
    if (const Tracer* tracer = calls_.tracer()) place.trace = kernel.host_function ? tracer->on_host(serial, on_host) : tracer->on_gpu();
    if (kernel.extent_at) reinterpret_cast<Extent*>(parameters + kernel.extent_at)->signature.low |= calls_.in_handler();
    auto has_failed = [&] { return __atomic_load_n(&place.status->failure, __ATOMIC_ACQUIRE) != kNone; };

    if (kernel.host_function) {
      without_gil([&] { return kernel.host_function(parameters), 0; });
      if (has_failed()) raise_failure(kernel);
    } else if (has_failed()) {
      call_method(calls_.self(), NAME("check"));
    } else if (kernel.launch && !capturing) {
      runtime::StreamOrder::of(kernel.order).launch(runtime::Launch::of(kernel.launch), to_pointer(stream), blocks, parameters);
    } else {
      call(kernel.enqueue, number(blocks), bytes(parameters, size), stream);
    }
  }

  // Put this call's addresses and lengths in place of the plan's. Returns the number of blocks.
  uint32 fill(const Kernel& kernel, char* parameters, bool capturing) {
    for (auto [offset, index] : kernel.addresses) std::memcpy(parameters + offset, &(*this)[index].header.data, sizeof(char*));
    if (!kernel.sizing) return kernel.blocks;
    Extent& extent = *reinterpret_cast<Extent*>(parameters + kernel.extent_at);
    Argument& input = operand(kernel, 0);
    extent.input_segment = input.sharing.segment, extent.output_segment = operand(kernel, 1).sharing.segment;
    if (input.table_for && capturing && kernel.sizing->is_direct()) {
      auto [low, high] = input.header.bounds();
      extent.input_segment = {to_pointer<uint64>(call(input.table_for, number(low), number(high))), low};
    }
    if (!signature_) return kernel.blocks;
    extent.signature = *signature_;
    return kernel.sizing->fill((*this)[0].header.contiguous_bytes(), extent, reinterpret_cast<Span*>(parameters + kernel.spans_at));
  }

  Argument& operand(const Kernel& kernel, size_t position) { return (*this)[kernel.addresses.at(position).second]; }

  // A signal handler's exception may be set already, and then stays the one to raise.
  [[noreturn]] void raise_failure(const Kernel& kernel) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    Py_XDECREF(at_boundary([&] {
      if (kernel.withdraw) {
        auto [low, high] = operand(kernel, 1).header.bounds();
        call(kernel.withdraw, number(low), number(high));
      }
      return call_method(calls_.self(), NAME("check"));
    }));
    if (type) PyErr_Restore(type, error, traceback);
    if (!PyErr_Occurred()) raise(PyExc_SystemError, "a kernel failed, and its communicator knows of no error");
    throw Raised{};
  }

  Calls& calls_;
  PyObject* stream_;
  size_t count_;
  Argument few_[2];
  std::unique_ptr<Argument[]> many_;
  std::optional<Signature> signature_;
  Ref results_;  // of a plan's steps
};

// A plan on the addresses that it was made for.
class FixedPlan : public Object<FixedPlan> {
 public:
  Ref init(Arguments arguments) {
    calls_ = arguments[0], plan_.emplace(arguments[1]);
    return Py_None;
  }

  Ref run(Arguments arguments) {
    Invocation(Calls::of(calls_), arguments[0], 0).run(plan_.value());
    return Py_None;
  }

 private:
  Ref calls_;
  std::optional<Plan> plan_;
};

class PlanCache : public Object<PlanCache> {
 public:
  Ref init(Arguments arguments) {
    calls_ = arguments[0];
    return Py_None;
  }

  Ref run(Arguments arguments) {
    if (!runtime::Arrays::instance().knows_types(arguments.from(2))) return run_adapted(arguments);
    Invocation invocation(Calls::of(calls_), arguments[1], arguments.from(2).size);
    std::shared_ptr<Plan> plan = prepare(arguments, invocation);
    invocation.run(*plan);
    return invocation.results(*plan);
  }

  Ref run_step(Arguments arguments) {
    Invocation invocation(Calls::of(calls_), arguments[3], arguments.from(4).size);
    std::shared_ptr<Plan> plan = prepare(arguments.from(2), invocation);
    return invocation.run_step(*plan, to_unsigned(arguments[0]), to_pointer<uint64>(arguments[1])), Py_None;
  }

  Ref set_segments(Arguments arguments) { return segments_ = Segments(arguments[0]), Py_None; }
  Ref set_capture(Arguments arguments) { return table_for_ = arguments[0] == Py_None ? Ref() : Ref(arguments[0]), Py_None; }

  Ref clear(Arguments = {}) {
    auto dropped = std::exchange(plans_, {});  // dropping a plan may run Python, which must find the cache whole
    PyDict_Clear(call_numbers_);
    return Py_None;
  }

 private:
  friend class PreparedCall;
  static constexpr size_t kMostPlans = 4096;

  // How much of a call a plan depends on, beside its options and the kinds of its arrays.
  enum Scope { kAnyLength, kLayouts, kAddresses, kScopes };

  Ref run_adapted(Arguments arguments) {
    static Ref& run = *new Ref;  // not set by its initialiser, whose lock must never be held across Python
    if (!run) run = imported("allsum.collectives.adapters", NAME("run"));
    return call(run, self(), arguments[0], arguments[1], tuple_of(arguments.size - 2, [&](size_t i) { return arguments[2 + i]; }));
  }

  std::shared_ptr<Plan> prepare(Arguments arguments, Invocation& invocation) {
    PyObject* call = arguments[0];
    for (size_t i = 0; i < invocation.size(); ++i) invocation[i].array = arguments[2 + i];
    for (size_t i = 0; i < invocation.size(); ++i) read(call, invocation, i);
    for (int64 call_number = number_of(call);;) {
      std::shared_ptr<Plan> plan = call_number ? look_up(call_number, invocation) : nullptr;
      if (!plan) plan = make(call, invocation), call_number = number_of(call);
      if (plan->missing.empty()) return plan;
      for (auto& [index, shape] : plan->missing) {
        if (!invocation.allocate(*plan, shape, invocation[index])) read(call, invocation, index);
      }
    }
  }

  void read(PyObject* call, Invocation& invocation, size_t index) {
    Argument& argument = invocation[index];
    argument.sharing = {};
    if (argument.is_absent()) return;
    if (index && argument.array == invocation[0].array) {
      argument.header = invocation[0].header, argument.sharing = invocation[0].sharing;
      return;
    }
    try {
      runtime::Arrays::instance().read(argument.array, NAME("an array"), argument.header);
    } catch (Raised) {
      if (!PyErr_ExceptionMatches(PyExc_Exception)) throw;
      PyErr_Clear();  // the operation finds the same fault, and knows the array's name
      for (size_t i = 0; i < invocation.size(); ++i) invocation[i].sharing = {};
      describe(call, invocation);
      runtime::Arrays::instance().read(argument.array, NAME("an array"), argument.header);
    }
    argument.sharing = segments_.find(argument.header);
    if (table_for_ && index == 0 && argument.sharing.access == kPrivate && argument.header.gpu >= 0) {
      argument.sharing.access = kReadable, argument.table_for = table_for_;
    }
  }

  Ref describe(PyObject* call, Invocation& invocation) {
    Ref access = tuple_of(invocation.size(), [&](size_t i) { return number(int64(invocation[i].sharing.access)); });
    return call_method(self(), NAME("make"), call, invocation.arrays(), access);
  }

  // 0 if it is new. The operation refuses an unhashable option by name.
  int64 number_of(PyObject* call) const {
    PyObject* call_number = PyDict_GetItemWithError(call_numbers_, call);
    return call_number ? to_signed(call_number) : (PyErr_Clear(), 0);
  }

  std::shared_ptr<Plan> look_up(int64 call_number, Invocation& invocation) {
    for (int scope = 0; scope < kScopes; ++scope) {
      if (!write_key(Scope(scope), call_number, invocation, key_)) continue;
      auto found = plans_.find(key_);
      if (found == plans_.end()) continue;
      for (const auto& plan : found->second) {
        if (scope != kAnyLength || invocation.fits(*plan)) return plan;
      }
    }
    return nullptr;
  }

  std::shared_ptr<Plan> make(PyObject* call, Invocation& invocation) {
    auto plan = std::make_shared<Plan>(describe(call, invocation));
    if (plans_.size() >= kMostPlans) clear();
    if (!PyDict_GetItemWithError(call_numbers_, call)) checked(PyDict_SetItem(call_numbers_, call, number(++last_call_number_)));
    int64 call_number = to_signed(PyDict_GetItem(call_numbers_, call));
    if (plan->any_length && plan->kernel) plan->grain_bytes = plan->kernel->sizing->grain_bytes(invocation[0].header.contiguous_bytes());
    Key key;
    if (!(plan->any_length && write_key(kAnyLength, call_number, invocation, key) && invocation.fits(*plan))) {
      plan->any_length.reset();
      write_key(plan->run ? kAddresses : kLayouts, call_number, invocation, key);
    }
    plans_[key].push_back(plan);
    return plan;
  }

  // Returns false if no plan of this scope can serve the call.
  static bool write_key(Scope scope, int64 call_number, Invocation& invocation, Key& key) {
    key.clear();
    key.add(call_number * kScopes + scope);
    if (scope == kAnyLength && invocation.size() != 2) return false;
    for (size_t i = 0; i < invocation.size(); ++i) {
      const Argument& argument = invocation[i];
      if (argument.is_absent()) {
        if (scope == kAnyLength && i == 0) return false;
        key.add(int64(0));
        continue;
      }
      const Header& header = argument.header;
      if (scope == kAnyLength && !(header.axes && header.contiguous_bytes())) return false;
      scope == kAnyLength ? header.add_kind(key) : header.add_layout(key);
      int64 address = reinterpret_cast<int64>(header.data), alignment = (address | 16) & -(address | 16);
      key.add(4 * (scope == kAddresses ? address : alignment) + argument.sharing.access);
    }
    return scope == kAddresses || add_overlaps(invocation, key) || scope == kLayouts;
  }

  // Add where each array lies against the first one that its bounds meet. Returns whether all that meet start together.
  static bool add_overlaps(Invocation& invocation, Key& key) {
    struct Bounds {
      char *low, *high;
      size_t index;
    };
    Bounds few[2];
    std::vector<Bounds> many(invocation.size() > 2 ? invocation.size() : 0);
    Bounds *begin = many.empty() ? few : many.data(), *end = begin;
    for (size_t i = 0; i < invocation.size(); ++i) {
      if (invocation[i].is_absent()) continue;
      auto [low, high] = invocation[i].header.bounds();
      if (low < high) *end++ = {low, high, i};
    }
    std::sort(begin, end, [](const Bounds& a, const Bounds& b) { return std::tie(a.low, a.index) < std::tie(b.low, b.index); });
    bool start_together = true;
    for (Bounds *first = begin, *next = begin + 1; next < end; ++next) {
      if (next->low >= first->high) {
        first = next;
        continue;
      }
      key.add(first->index), key.add(next->index), key.add(next->low - first->low);
      start_together &= next->low == first->low;
      first->high = std::max(first->high, next->high);
    }
    return start_together;
  }

  Ref calls_;
  Ref call_numbers_ = own(PyDict_New());
  int64 last_call_number_ = 0;
  Key key_;  // of a look-up, which runs no Python
  runtime::ByKey<std::vector<std::shared_ptr<Plan>>> plans_;
  Segments segments_;
  Ref table_for_;
};

}  // namespace allsum::collectives
