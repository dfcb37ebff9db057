// A step on host arrays as a Python builtin. In Python these few lines would take longer than a small all-reduce.
#pragma once

#include "collectives/algorithms/kernels.cuh"

namespace allsum::collectives {

// `parts` is the tuple that shm.py makes.
template <class Call> PyObject* run_step(void (&kernel)(Call), PyObject* parts) {
  enum Part { kParameters, kIsNested, kRefuseNested, kTakeTurn, kEnter, kWithdraw, kRaiseFailure, kEndTurn };
  auto result_of = [&](Part part) {
    PyObject* result = PyObject_CallNoArgs(PyTuple_GetItem(parts, part));
    Py_DecRef(result);
    return result;  // only to compare
  };
  auto despite_error = [&](Part part) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    result_of(part);
    if (type) PyErr_Restore(type, error, traceback);
  };

  if (PyObject_IsTrue(result_of(kIsNested))) return result_of(kRefuseNested);
  if (!result_of(kTakeTurn)) return nullptr;
  if (result_of(kEnter)) {
    const Call& call = *reinterpret_cast<const Call*>(PyBytes_AsString(PyTuple_GetItem(parts, kParameters)));
    {
      CallScope scope;
      kernel(call);
    }
    if (load_relaxed(&call.membership.status->failure)) {
      despite_error(kWithdraw);
      if (!PyErr_Occurred()) result_of(kRaiseFailure);
    }
  }
  despite_error(kEndTurn);
  return PyErr_Occurred() ? nullptr : PyBool_FromLong(true);
}

}  // namespace allsum::collectives
