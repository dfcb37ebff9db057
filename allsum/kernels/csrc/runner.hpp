// A kernel whose parameters are packed once, but for each call's addresses and numbers. runner.py describes them.
#pragma once

#include <cstring>

#include "runtime/csrc/cuda.hpp"

namespace allsum::kernels {

using namespace python;

class KernelRunner : public Object<KernelRunner> {
 public:
  Ref init(Arguments arguments) {
    launch_ = arguments[0], parameters_ = to_bytes(arguments[1]);
    address_offsets_ = to_numbers(arguments[2]);
    for_items(arguments[3], [&](PyObject* pair) { numbers_.push_back({to_unsigned(item(pair, 0)), is_true(item(pair, 1))}); });
    return Py_None;
  }

  void run(runtime::Handle stream, const std::vector<int64>& addresses, PyObject* numbers) const {
    if (addresses.size() > address_offsets_.size()) raise(PyExc_TypeError, "a kernel got more arrays than it takes");
    std::string parameters = parameters_;
    auto put = [&](size_t offset, auto value) { std::memcpy(&parameters[offset], &value, sizeof value); };
    for (size_t i = 0; i < addresses.size(); ++i) put(address_offsets_[i], addresses[i]);
    for (size_t i = 0; i < numbers_.size(); ++i) {
      auto [offset, is_float] = numbers_[i];
      is_float ? put(offset, checked(PyFloat_AsDouble(item(numbers, i)))) : put(offset, to_signed(item(numbers, i)));
    }
    runtime::Launch::of(launch_).run(stream, parameters.data());
  }

  Ref python_run(Arguments arguments) {
    run(to_pointer(arguments[0]), to_numbers(own(PySequence_Tuple(arguments[1]))), own(PySequence_Tuple(arguments[2])));
    return Py_None;
  }

 private:
  struct Number {
    size_t offset;
    bool is_float;
  };

  Ref launch_;
  std::string parameters_;
  std::vector<int64> address_offsets_;
  std::vector<Number> numbers_;
};

}  // namespace allsum::kernels
