// The path of every call of a compute kernel: read the arrays' headers, find the plan, allocate the results, and launch.
// operation.py describes what a plan holds, and makes one when none is found.
#pragma once

#include <memory>

#include "kernels/csrc/runner.hpp"
#include "runtime/csrc/arrays.hpp"

namespace allsum::kernels {

// `_Hazard` of operation.py.
struct Hazard {
  int64 output, other, low, high;
  bool may_coincide;

  bool arises(const std::vector<int64>& addresses) const {
    int64 distance = addresses[other] - addresses[output];
    return low < distance && distance < high && (distance || !may_coincide);
  }
};

// `_Plan` of operation.py.
struct Plan {
  struct Allocation {
    size_t index;
    Ref allocate, allocate_for_stream;
  };

  Ref run, current_stream, address_of;
  bool is_empty;
  std::vector<Allocation> allocations;
  std::vector<Hazard> hazards;

  explicit Plan(PyObject* python) {
    run = optional(python, NAME("run")), current_stream = optional(python, NAME("current_stream"));
    address_of = attribute(python, NAME("address_of"));
    is_empty = is_true(attribute(python, NAME("is_empty")));
    for_items(attribute(python, NAME("allocations")), [&](PyObject* each) {
      allocations.push_back({to_unsigned(item(each, 0)), item(each, 1), item(each, 2)});
    });
    for_items(attribute(python, NAME("hazards")), [&](PyObject* each) {
      std::vector<int64> fields = to_numbers(each);
      hazards.push_back({fields.at(0), fields.at(1), fields.at(2), fields.at(3), fields.at(4) != 0});
    });
  }
};

class Operation : public Object<Operation> {
 public:
  Ref init(Arguments arguments) {
    for_items(arguments[0], [&](PyObject* name) { names_.emplace_back(name); });
    outputs_ = to_unsigned(arguments[1]), most_plans_ = to_unsigned(arguments[2]);
    return Py_None;
  }

  Ref run(Arguments arguments) {
    PyObject *numbers = arguments[1], *stream = arguments[3];
    std::vector<Ref> arrays = gather(arguments[0], arguments[2]);
    runtime::Key key;
    std::vector<int64> addresses = read(arrays, key);

    Ref detours = own(PyTuple_New(0));
    std::shared_ptr<Plan> plan = find(key, arrays, detours);
    if (std::any_of(plan->hazards.begin(), plan->hazards.end(), [&](const Hazard& each) { return each.arises(addresses); })) {
      detours = call_method(self(), NAME("find_detours"), as_tuple(arrays));
      for (int64 output : to_numbers(detours)) key.add(output);
      plan = find(key, arrays, detours);
    }

    for (auto& [index, allocate, allocate_for_stream] : plan->allocations) {
      arrays[index] = stream == Py_None ? call(allocate) : call(allocate_for_stream, stream);
      if (plan->run) addresses[index] = to_signed(call(plan->address_of, arrays[index]));
    }
    if (plan->run) {
      launch(*plan, plan->current_stream ? runtime::stream_handle(stream, plan->current_stream) : Ref(Py_None), addresses, numbers);
    } else if (!plan->is_empty) {
      call_method(self(), NAME("compute_on_host"), as_tuple(arrays), numbers, detours);
    }
    return outputs_ == 1 ? arrays.back() : tuple_of(outputs_, [&](size_t i) { return arrays[arrays.size() - outputs_ + i]; });
  }

 private:
  static constexpr int64 kVectorBytes = 16;

  static Ref as_tuple(const std::vector<Ref>& arrays) {
    return tuple_of(arrays.size(), [&](size_t i) { return arrays[i]; });
  }

  std::vector<Ref> gather(PyObject* inputs, PyObject* out) {
    std::vector<Ref> arrays;
    arrays.reserve(names_.size());
    auto add = [&](PyObject* array) { arrays.emplace_back(array); };
    for_items(inputs, add);
    if (outputs_ == 1 || out == Py_None) {
      arrays.insert(arrays.end(), outputs_, out);
    } else {
      for_items(call_method(self(), NAME("split_outputs"), out), add);
    }
    if (arrays.size() != names_.size()) raise(PyExc_TypeError, "an operation got the wrong number of arrays");
    return arrays;
  }

  // Returns their addresses.
  std::vector<int64> read(const std::vector<Ref>& arrays, runtime::Key& key) const {
    std::vector<int64> addresses(arrays.size());
    runtime::Header header;
    for (size_t i = 0; i < arrays.size(); ++i) {
      if (arrays[i] == Py_None) {
        key.add(int64(0));
        continue;
      }
      runtime::Arrays::instance().read(arrays[i], names_[i], header);
      addresses[i] = reinterpret_cast<int64>(header.data);
      header.add_layout(key), key.add(addresses[i] % kVectorBytes);
    }
    return addresses;
  }

  std::shared_ptr<Plan> find(const runtime::Key& key, const std::vector<Ref>& arrays, PyObject* detours) {
    if (auto found = plans_.find(key); found != plans_.end()) return found->second;
    auto plan = std::make_shared<Plan>(call_method(self(), NAME("make_plan"), as_tuple(arrays), detours));
    if (plans_.size() >= most_plans_) std::exchange(plans_, {});  // dropping a plan may run Python, which must find the cache whole
    plans_.emplace(key, plan);
    return plan;
  }

  static void launch(const Plan& plan, PyObject* stream, const std::vector<int64>& addresses, PyObject* numbers) {
    if (KernelRunner::is_type_of(plan.run)) return KernelRunner::of(plan.run).run(to_pointer(stream), addresses, numbers);
    Ref list = own(PyList_New(addresses.size()));
    for (size_t i = 0; i < addresses.size(); ++i) PyList_SetItem(list, i, number(addresses[i]).release());
    call(plan.run, stream, list, numbers);
  }

  std::vector<Ref> names_;
  size_t outputs_ = 1, most_plans_ = 0;
  runtime::ByKey<std::shared_ptr<Plan>> plans_;
};

}  // namespace allsum::kernels
