// The little of Python's stable ABI that the call path needs, with references that own and errors that throw.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <new>
#include <string>
#include <utility>
#include <vector>

#include "runtime/numeric.cuh"

namespace allsum::python {

struct Raised {};  // Python's exception is set

class Ref {
 public:
  Ref() = default;
  Ref(PyObject* borrowed) : object_(borrowed) { Py_XINCREF(object_); }
  Ref(const Ref& other) : Ref(other.object_) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept { return std::swap(object_, other.object_), *this; }
  ~Ref() { Py_XDECREF(object_); }

  operator PyObject*() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

  // Takes what a function of the ABI returned.
  friend Ref own(PyObject* result);

 private:
  PyObject* object_ = nullptr;
};

inline Ref own(PyObject* result) {
  if (!result) throw Raised{};
  Ref owner;
  owner.object_ = result;
  return owner;
}

template <class Number> Number checked(Number result) {
  if (result == Number(-1) && PyErr_Occurred()) throw Raised{};
  return result;
}

[[noreturn]] inline void raise(PyObject* type, const char* message) {
  PyErr_SetString(type, message);
  throw Raised{};
}

// Python ends a daemon thread that wants the GIL during shutdown, by unwinding it. Our destructors would then run
// without the GIL, so the thread sleeps here instead.
template <class Function> auto outliving_python(Function function) {
  struct Guard {
    bool returned = false;
    ~Guard() {
      while (!returned) pause();
    }
  } guard;
  auto result = function();
  guard.returned = true;
  return result;
}

// `function` must not throw.
template <class Function> auto without_gil(Function function) {
  return outliving_python([&] {
    PyThreadState* thread = PyEval_SaveThread();
    auto result = function();
    PyEval_RestoreThread(thread);
    return result;
  });
}

// An interned string, made once for each place that names it.
#define NAME(text) ([] { static PyObject* name = PyUnicode_InternFromString(text); return name; }())

inline Ref attribute(PyObject* object, PyObject* name) {
  return own(outliving_python([&] { return PyObject_GetAttr(object, name); }));
}

// Null in place of None.
inline Ref optional(PyObject* object, PyObject* name) {
  Ref value = attribute(object, name);
  return value == Py_None ? Ref() : value;
}

template <class... Objects> Ref call(PyObject* function, const Objects&... arguments) {
  return own(outliving_python([&] {
    return PyObject_CallFunctionObjArgs(function, static_cast<PyObject*>(arguments)..., nullptr);
  }));
}

template <class... Objects> Ref call_method(PyObject* object, PyObject* name, const Objects&... arguments) {
  return own(outliving_python([&] {
    return PyObject_CallMethodObjArgs(object, name, static_cast<PyObject*>(arguments)..., nullptr);
  }));
}

inline Ref imported(const char* module, PyObject* name) { return attribute(own(PyImport_ImportModule(module)), name); }

inline bool is_true(PyObject* object) { return checked(PyObject_IsTrue(object)); }
inline int64 to_signed(PyObject* number) { return checked(PyLong_AsLongLong(number)); }
inline uint64 to_unsigned(PyObject* number) { return checked(PyLong_AsUnsignedLongLong(number)); }
template <class T = void> T* to_pointer(PyObject* number) { return reinterpret_cast<T*>(to_unsigned(number)); }

inline Ref number(uint64 value) { return own(PyLong_FromUnsignedLongLong(value)); }
inline Ref number(const void* pointer) { return number(reinterpret_cast<uint64>(pointer)); }
inline Ref boolean(bool value) { return value ? Py_True : Py_False; }

inline std::string_view to_bytes(PyObject* bytes) {
  char* data;
  Py_ssize_t size;
  checked(PyBytes_AsStringAndSize(bytes, &data, &size));
  return {data, size_t(size)};
}

inline Ref bytes(const void* data, size_t size) {
  return own(PyBytes_FromStringAndSize(static_cast<const char*>(data), size));
}

template <class... Objects> Ref tuple(const Objects&... items) {
  return own(PyTuple_Pack(sizeof...(items), static_cast<PyObject*>(items)...));
}

template <class Make> Ref tuple_of(size_t size, Make make) {
  Ref result = own(PyTuple_New(size));
  for (size_t i = 0; i < size; ++i) PyTuple_SetItem(result, i, Ref(make(i)).release());
  return result;
}

// Borrowed.
inline PyObject* item(PyObject* tuple, size_t index) {
  if (PyObject* found = PyTuple_GetItem(tuple, index)) return found;
  throw Raised{};
}

template <class Visit> void for_items(PyObject* tuple, Visit visit) {
  for (Py_ssize_t i = 0, size = checked(PyTuple_Size(tuple)); i < size; ++i) visit(item(tuple, i));
}

inline std::vector<int64> to_numbers(PyObject* tuple) {
  std::vector<int64> numbers;
  for_items(tuple, [&](PyObject* each) { numbers.push_back(to_signed(each)); });
  return numbers;
}

// Functions take their arguments by position only.
struct Arguments {
  PyObject* const* items;
  size_t size;

  PyObject* operator[](size_t index) const {
    if (index >= size) raise(PyExc_TypeError, "too few arguments");
    return items[index];
  }
  Arguments from(size_t index) const { return {items + index, size - index}; }
};

template <class Function> PyObject* at_boundary(Function function) {
  try {
    return Ref(function()).release();
  } catch (Raised) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

template <Ref (*Function)(Arguments)> PyMethodDef function(const char* name) {
  PyObject* (*wrapper)(PyObject*, PyObject* const*, Py_ssize_t) = [](PyObject*, PyObject* const* items, Py_ssize_t size) {
    return at_boundary([&] { return Function({items, size_t(size)}); });
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(wrapper)), METH_FASTCALL};
}

// The base of a C++ class `T` that is a Python type too. `T::init` is its `__init__`. Python's collector does not see
// the references that it holds, so they must lead to no cycle, or be dropped by hand.
template <class T> class Object {
 public:
  PyObject* self() { return reinterpret_cast<PyObject*>(reinterpret_cast<char*>(this) - kOffset); }

  static bool is_type_of(PyObject* object) { return PyObject_TypeCheck(object, type_); }

  static T& of(PyObject* object) {
    if (!is_type_of(object)) raise(PyExc_TypeError, "an argument is not of the call path's own type");
    return unchecked(object);
  }

  template <Ref (T::*Method)(Arguments)> static PyMethodDef method(const char* name) {
    PyObject* (*wrapper)(PyObject*, PyObject* const*, Py_ssize_t) = [](PyObject* self, PyObject* const* items, Py_ssize_t size) {
      return at_boundary([&] { return (unchecked(self).*Method)({items, size_t(size)}); });
    };
    return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(wrapper)), METH_FASTCALL};
  }

  static void define(PyObject* module, const char* name, std::vector<PyMethodDef> methods) {
    methods.push_back(method<&T::init>("__init__"));
    methods.back().ml_flags |= METH_COEXIST;
    methods.push_back({});
    PyType_Slot slots[] = {
        {Py_tp_new, reinterpret_cast<void*>(create)},
        {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
        {Py_tp_methods, (new std::vector(std::move(methods)))->data()},
        {},
    };
    PyType_Spec spec = {name, kOffset + sizeof(T), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    type_ = reinterpret_cast<PyTypeObject*>(own(PyType_FromSpec(&spec)).release());
    PyObject* type = reinterpret_cast<PyObject*>(type_);
    checked(PyObject_SetAttr(type, NAME("__init__"), attribute(type, NAME("__init__"))));  // which fills its slot
    checked(PyModule_AddType(module, type_));
  }

 private:
  static constexpr int kOffset = (sizeof(PyObject) + 15) / 16 * 16;
  static inline PyTypeObject* type_;

  static T& unchecked(PyObject* object) { return *reinterpret_cast<T*>(reinterpret_cast<char*>(object) + kOffset); }

  static PyObject* create(PyTypeObject* type, PyObject*, PyObject*) {
    PyObject* object = PyType_GenericAlloc(type, 0);
    if (object) new (&unchecked(object)) T();
    return object;
  }

  static void destroy(PyObject* object) {
    PyTypeObject* type = Py_TYPE(object);
    unchecked(object).~T();
    reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
  }
};

}  // namespace allsum::python
