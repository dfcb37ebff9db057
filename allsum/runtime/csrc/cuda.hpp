// Launch kernels and order streams. The driver is found at run time, so building this needs no CUDA.
#pragma once

#include <dlfcn.h>

#include <optional>

#include "runtime/csrc/python.hpp"

namespace allsum::runtime {

using namespace python;

using Handle = void*;  // of a context, function, stream or event

// CUlaunchConfig.
struct LaunchConfig {
  uint32 grid[3], block[3], shared_bytes;
  Handle stream;
  const void* attributes;
  uint32 attribute_count;
};

struct Driver {
  int (*get_context)(Handle*);
  int (*push_context)(Handle);
  int (*pop_context)(Handle*);
  int (*launch)(const LaunchConfig*, Handle, void**, void**);
  int (*capture_status)(Handle, int*);
  int (*stream_id)(Handle, uint64*);
  int (*wait_event)(Handle, Handle, uint32);
  int (*record_event)(Handle, Handle);
  int (*query_event)(Handle);
  int (*exchange_capture_mode)(int*);
  int (*pointer_attribute)(void*, int, const void*);

  // Python has started the driver before it has any handle to pass.
  static const Driver& instance() {
    static const Driver driver = [] {
      Driver driver;
      void* library = dlopen("libcuda.so.1", RTLD_NOW);
      if (!library) raise(PyExc_OSError, dlerror());
      auto find = [&](auto& function, const char* symbol) { *reinterpret_cast<void**>(&function) = dlsym(library, symbol); };
      find(driver.get_context, "cuCtxGetCurrent");
      find(driver.push_context, "cuCtxPushCurrent_v2");
      find(driver.pop_context, "cuCtxPopCurrent_v2");
      find(driver.launch, "cuLaunchKernelEx");
      find(driver.capture_status, "cuStreamIsCapturing");
      find(driver.stream_id, "cuStreamGetId");
      find(driver.wait_event, "cuStreamWaitEvent");
      find(driver.record_event, "cuEventRecord");
      find(driver.query_event, "cuEventQuery");
      find(driver.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
      find(driver.pointer_attribute, "cuPointerGetAttribute");
      return driver;
    }();
    return driver;
  }
};

// Run `work(driver)` in a GPU's context, and raise if it returns an error. A full queue makes the driver block, so the
// GIL is released.
template <class Work> void on_gpu(Handle context, PyObject* what, Work work) {
  const Driver& driver = Driver::instance();
  int status = without_gil([&] {
    Handle current = nullptr;
    driver.get_context(&current);
    if (current == context) return work(driver);
    driver.push_context(context);
    int status = work(driver);
    driver.pop_context(&current);
    return status;
  });
  if (status) call(imported("allsum.runtime.devices", NAME("raise_failure")), what, number(status));
}

// The handle of a call's `stream=`. `current_stream` is a library's `stream_reader`.
inline Ref stream_handle(PyObject* stream, PyObject* current_stream) {
  if (stream == Py_None) {
    Ref current = call(current_stream);
    return PyLong_CheckExact(static_cast<PyObject*>(current)) ? current : attribute(current, NAME("ptr"));
  }
  if (PyLong_CheckExact(stream) && to_signed(stream) >= 0) return stream;
  static Ref& handle_of = *new Ref;
  if (!handle_of) handle_of = imported("allsum.runtime.streams", NAME("handle_of"));
  return call(handle_of, stream);
}

inline Ref python_stream_handle(Arguments arguments) { return stream_handle(arguments[0], arguments[1]); }

inline bool is_capturing(Handle stream) {
  int status = 0;
  return stream && !Driver::instance().capture_status(stream, &status) && status;
}

// What tells the allocation at this address from every other that the process ever makes. 0 if there is none.
inline uint64 allocation_id(const void* address) {
  constexpr int kBufferId = 7;
  uint64 id = 0;
  return Driver::instance().pointer_attribute(&id, kBufferId, address) ? 0 : id;
}

inline Ref python_allocation_id(Arguments arguments) { return number(allocation_id(to_pointer(arguments[0]))); }

inline Ref stream_is_capturing(Arguments arguments) { return boolean(is_capturing(to_pointer(arguments[0]))); }

inline Ref join_streams(Arguments arguments) {
  Handle waiter = to_pointer(arguments[1]), awaited = to_pointer(arguments[2]), event = to_pointer(arguments[3]);
  on_gpu(to_pointer(arguments[0]), NAME("joining two streams"), [&](const Driver& driver) {
    int status = driver.record_event(event, awaited);
    return status ? status : driver.wait_event(waiter, event, 0);
  });
  return Py_None;
}

inline Ref record_event(Arguments arguments) {
  Handle event = to_pointer(arguments[1]), stream = to_pointer(arguments[2]);
  on_gpu(to_pointer(arguments[0]), NAME("cuEventRecord"), [&](const Driver& driver) { return driver.record_event(event, stream); });
  return Py_None;
}

inline Ref wait_event(Arguments arguments) {
  Handle event = to_pointer(arguments[1]), stream = to_pointer(arguments[2]);
  on_gpu(to_pointer(arguments[0]), NAME("cuStreamWaitEvent"), [&](const Driver& driver) { return driver.wait_event(stream, event, 0); });
  return Py_None;
}

inline Ref is_event_done(Arguments arguments) {
  constexpr int kNotReady = 600, kRelaxedCapture = 2;
  Handle event = to_pointer(arguments[1]);
  int status = 0;
  on_gpu(to_pointer(arguments[0]), NAME("work on the GPU"), [&](const Driver& driver) {
    int mode = kRelaxedCapture;  // or the query would break a capture
    driver.exchange_capture_mode(&mode);
    status = driver.query_event(event);
    driver.exchange_capture_mode(&mode);
    return status == kNotReady ? 0 : status;
  });
  return boolean(!status);
}

class Launch : public Object<Launch> {
 public:
  Ref init(Arguments arguments) {
    constexpr size_t kAttributeBytes = 72;
    what_ = arguments[0], context_ = to_pointer(arguments[1]), function_ = to_pointer(arguments[2]);
    for (int axis = 0; axis < 3; ++axis) {
      config_.grid[axis] = to_unsigned(item(arguments[3], axis)), config_.block[axis] = to_unsigned(item(arguments[4], axis));
    }
    config_.shared_bytes = to_unsigned(arguments[5]);
    attributes_ = arguments[6];
    config_.attributes = to_bytes(attributes_).data(), config_.attribute_count = to_bytes(attributes_).size() / kAttributeBytes;
    pack_ = arguments[7];
    return Py_None;
  }

  int start(const Driver& driver, Handle stream, uint32 blocks, const void* parameters) const {
    LaunchConfig config = config_;
    config.stream = stream, config.grid[0] = blocks;
    return driver.launch(&config, function_, const_cast<void**>(&parameters), nullptr);
  }

  // Each item is a launch, its blocks, its parameters and its stream, all on one GPU. This keeps the GIL, so that no
  // other thread starts to load a kernel or free memory between two of them.
  static Ref together(Arguments arguments) {
    struct Item {
      const Launch& launch;
      Handle stream;
      uint32 blocks;
      Ref parameters;
    };
    std::vector<Item> items;
    for_items(arguments[0], [&](PyObject* each) {
      const Launch& launch = Launch::of(item(each, 0));
      items.push_back({launch, to_pointer(item(each, 3)), uint32(to_unsigned(item(each, 1))), call(launch.pack_, item(each, 2))});
    });
    const Driver& driver = Driver::instance();
    Handle context = items.at(0).launch.context_;
    int status = 0;
    driver.push_context(context);
    for (const Item& each : items) status = status ? status : each.launch.start(driver, each.stream, each.blocks, to_bytes(each.parameters).data());
    driver.pop_context(&context);
    if (status) call(imported("allsum.runtime.devices", NAME("raise_failure")), items[0].launch.what_, number(status));
    return Py_None;
  }

  PyObject* what() const { return what_; }

  void run(Handle stream, const void* parameters) const { run(stream, config_.grid[0], parameters); }

  Ref with_fields(Arguments arguments) {
    Ref fields = tuple_of(arguments.size - 1, [&](size_t i) { return arguments[i + 1]; });
    run(to_pointer(arguments[0]), to_bytes(own(PyObject_CallObject(pack_, fields))).data());
    return Py_None;
  }

  Ref packed(Arguments arguments) {
    run(to_pointer(arguments[2]), to_unsigned(arguments[0]), to_bytes(call(pack_, arguments[1])).data());
    return Py_None;
  }

 private:
  void run(Handle stream, uint32 blocks, const void* parameters) const {
    on_gpu(context_, what_, [&](const Driver& driver) { return start(driver, stream, blocks, parameters); });
  }

  Ref what_, attributes_, pack_;
  Handle context_, function_;
  LaunchConfig config_;
};

// One event follows a communicator's latest call. Each call waits for it first and records it last. ordering.py does
// the same for a graph.
class StreamOrder : public Object<StreamOrder> {
 public:
  Ref init(Arguments arguments) {
    context_ = to_pointer(arguments[0]), event_ = to_pointer(arguments[1]);
    return Py_None;
  }

  void launch(const Launch& launch, Handle stream, uint32 blocks, const void* parameters) {
    on_gpu(context_, launch.what(), [&](const Driver& driver) {
      int status = follow_latest(driver, stream);
      if (!status) status = launch.start(driver, stream, blocks, parameters);
      return status ? status : driver.record_event(event_, stream);
    });
  }

  Ref run(Arguments arguments) {
    Handle stream = to_pointer(arguments[0]);
    if (is_capturing(stream)) return has_graphs_ = true, call_method(self(), NAME("capture"), arguments[0], arguments[1]);
    on_gpu(context_, NAME("cuStreamWaitEvent"), [&](const Driver& driver) { return follow_latest(driver, stream); });
    call(arguments[1], arguments[0]);
    on_gpu(context_, NAME("cuEventRecord"), [&](const Driver& driver) { return driver.record_event(event_, stream); });
    return Py_None;
  }

 private:
  // A stream that has already waited needs no second wait, unless a graph may have been replayed since. Streams are
  // compared by id, because the driver reuses a destroyed one's handle while its work still runs.
  int follow_latest(const Driver& driver, Handle stream) {
    uint64 id = kDefaultStream;
    if (int status = stream ? driver.stream_id(stream, &id) : 0) return status;
    if (id == latest_stream_ && !has_graphs_) return 0;
    int status = driver.wait_event(stream, event_, 0);
    if (!status) latest_stream_ = id;
    return status;
  }

  static constexpr uint64 kDefaultStream = ~uint64(0);

  Handle context_, event_;
  std::optional<uint64> latest_stream_;
  bool has_graphs_ = false;
};

}  // namespace allsum::runtime
