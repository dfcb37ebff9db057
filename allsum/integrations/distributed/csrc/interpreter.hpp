// PyTorch calls a backend from any thread, and without the GIL.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <chrono>
#include <memory>
#include <optional>

namespace allsum {

// A Python object that any thread may copy or drop.
using Shared = std::shared_ptr<py::object>;

inline Shared share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* dropped) {
            if (!Py_IsInitialized()) return;
            py::gil_scoped_acquire gil;
            delete dropped;
          }};
}

// While it lives, this thread may run allsum's Python. Under a compiled function, Dynamo would try to trace that.
class InPython {
 public:
  static inline py::handle set_eval_frame;

  InPython() : tracer_(set_eval_frame(py::none())) {}
  ~InPython() {
    if (!tracer_.is_none()) Py_XDECREF(PyObject_CallOneArg(set_eval_frame.ptr(), tracer_.ptr()));
  }

 private:
  py::gil_scoped_acquire gil_;
  py::object tracer_;
};

// PyTorch says "none" with 0 in some places, and -1 in others.
inline std::optional<double> to_seconds(std::chrono::milliseconds timeout) {
  return timeout.count() > 0 ? std::optional(timeout.count() / 1e3) : std::nullopt;
}

}  // namespace allsum
