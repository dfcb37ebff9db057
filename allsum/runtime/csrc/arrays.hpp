// Read an array's header without running Python. What is new or unusual goes to arrays.py, which knows the rules,
// says what is wrong, and tells this file which types and dtypes it may read by itself from then on.
#pragma once

#include "runtime/csrc/python.hpp"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/ndarraytypes.h>

#include <algorithm>
#include <unordered_map>

namespace allsum::runtime {

using namespace python;

// Words that say all about a call but its addresses.
class Key {
 public:
  Key() { words_.reserve(kUsualWords); }
  void add(int64 word) { words_.push_back(word); }
  void add(const void* identity) { add(reinterpret_cast<int64>(identity)); }
  void clear() { words_.clear(); }
  bool operator==(const Key& other) const { return words_ == other.words_; }

  struct Hash {
    size_t operator()(const Key& key) const {
      uint64 hash = 0;
      for (uint64 word : key.words_) hash = ((hash << 5 | hash >> 59) ^ word) * 0x9e3779b97f4a7c15;
      return hash;
    }
  };

 private:
  static constexpr size_t kUsualWords = 32;
  std::vector<int64> words_;
};

template <class Value> using ByKey = std::unordered_map<Key, Value, Key::Hash>;

struct Header {
  static constexpr int kMostAxes = 64;

  Header() {}  // leaves the axes unset

  char* data;
  PyObject *library, *dtype;  // for their identities; both live for ever
  int64 itemsize;
  int gpu;  // -1 on the host
  bool writable;
  int axes;
  int64 shape[kMostAxes], byte_strides[kMostAxes];

  void add_kind(Key& key) const {
    key.add(library), key.add(dtype), key.add(2 * gpu + writable);
  }

  void add_layout(Key& key) const {
    add_kind(key), key.add(axes);
    for (int axis = 0; axis < axes; ++axis) key.add(shape[axis]), key.add(byte_strides[axis]);
  }

  // 0 if it is empty or not contiguous.
  uint64 contiguous_bytes() const {
    int64 bytes = itemsize;
    for (int axis = axes - 1; axis >= 0; bytes *= shape[axis--]) {
      if (shape[axis] != 1 && byte_strides[axis] != bytes) return 0;
    }
    return bytes;
  }

  // In elements, as a new array has it.
  int64 dense_stride(int axis) const {
    int64 stride = 1;
    while (++axis < axes) stride *= std::max<int64>(shape[axis], 1);
    return stride;
  }

  // The addresses that it lies between.
  std::pair<char*, char*> bounds() const {
    char *low = data, *high = data + itemsize;
    for (int axis = 0; axis < axes; ++axis) {
      if (!shape[axis]) return {data, data};
      (byte_strides[axis] < 0 ? low : high) += (shape[axis] - 1) * byte_strides[axis];
    }
    return {low, high};
  }
};

// `Constructor` of libraries.py.
class Constructor {
 public:
  explicit Constructor(PyObject* python)
      : make_(attribute(python, NAME("make"))),
        dtype_(attribute(python, NAME("dtype"))),
        current_gpu_(optional(python, NAME("current_gpu"))),
        gpu_(current_gpu_ ? to_signed(attribute(python, NAME("gpu"))) : -1),
        takes_strides_(is_true(attribute(python, NAME("takes_strides")))) {}

  bool is_usable() const { return !current_gpu_ || to_signed(call(current_gpu_)) == gpu_; }

  // `shape` is the header's, as a tuple.
  Ref make(PyObject* shape, const Header& header) const {
    if (!takes_strides_) return call(make_, shape, dtype_);
    return call(make_, shape, tuple_of(header.axes, [&](size_t axis) { return number(header.dense_stride(axis)); }), dtype_);
  }

 private:
  Ref make_, dtype_, current_gpu_;
  int64 gpu_;
  bool takes_strides_;
};

// The start of the table in a type's `__dlpack_c_exchange_api__`, and the tensor that it fills, in DLPack 1.
struct DLPackTensor {
  char* data;
  int32 device_type, device_id, axes;
  uint8 dtype_code, dtype_bits;
  uint16 dtype_lanes;
  int64 *shape, *strides;
  uint64 byte_offset;
};

struct DLPackExchange {
  uint32 major_version, minor_version;
  void *older_table, *allocator, *to_managed, *from_managed;
  int (*to_tensor)(PyObject*, DLPackTensor*);
};

class Arrays {
 public:
  static Arrays& instance() {
    static Arrays* arrays = new Arrays;  // never destroyed, since Python is gone by then
    return *arrays;
  }

  // Returns the layout that Python made, if it had to be asked.
  Ref read(PyObject* array, PyObject* name, Header& header) {
    if (read_by_itself(array, header)) return {};
    Ref view = call(describe_, array, name), layout = item(view, 1);
    header.data = to_pointer<char>(item(view, 0));
    header.library = attribute(layout, NAME("library"));
    header.dtype = attribute(layout, NAME("dtype"));
    header.itemsize = to_signed(attribute(header.dtype, NAME("itemsize")));
    Ref gpu = optional(layout, NAME("gpu"));
    header.gpu = gpu ? to_signed(gpu) : -1;
    header.writable = is_true(attribute(layout, NAME("writable")));
    read_axes(attribute(layout, NAME("shape")), attribute(layout, NAME("byte_strides")), header);
    return layout;
  }

  // For an array of the kind of `other` that a `Constructor` has just made, so that only its address is news.
  // Returns false if `read` must do it.
  bool read_new(PyObject* array, const Header& other, Header& header) const {
    const Reader* reader = reader_for(array);
    if (!reader || !(header.data = reader->address(*reader, array))) return false;
    header.library = other.library, header.dtype = other.dtype, header.itemsize = other.itemsize;
    header.gpu = other.gpu, header.writable = true;
    for (int axis = 0; axis < header.axes; ++axis) header.byte_strides[axis] = header.dense_stride(axis) * header.itemsize;
    return true;
  }

  // Whether each is None, or of a type that has been learnt.
  bool knows_types(Arguments arrays) const {
    for (size_t i = 0; i < arrays.size; ++i) {
      if (arrays[i] != Py_None && !reader_for(arrays[i])) return false;
    }
    return true;
  }

  static Ref are_plain(Arguments arrays) { return boolean(instance().knows_types(arrays)); }

  static Ref view(Arguments arguments) {
    Arrays& arrays = instance();
    Header header;
    Ref described = arrays.read(arguments[0], arguments[1], header);
    Key key;
    header.add_layout(key);
    auto found = arrays.layouts_.find(key);
    if (found == arrays.layouts_.end()) {
      if (!described) described = item(call(arrays.describe_, arguments[0], arguments[1]), 1);
      if (arrays.layouts_.size() >= kMostLayouts) arrays.layouts_.clear();
      found = arrays.layouts_.emplace(key, described).first;
    }
    Ref layout = found->second;
    return tuple(number(header.data), layout);
  }

  static Ref set_describer(Arguments arguments) {
    instance().describe_ = arguments[0];
    return Py_None;
  }

  static Ref learn(Arguments arguments) {
    Arrays& arrays = instance();
    PyObject *array = arguments[0], *library = arguments[1], *dtype = arguments[2];
    Ref known = tuple(dtype, attribute(dtype, NAME("itemsize")));
    checked(PyDict_SetItem(arrays.dtypes_, attribute(array, NAME("dtype")), known));
    if (!arrays.reader_for(array)) arrays.readers_.push_back(new_reader(array, library));
    return Py_None;
  }

 private:
  static constexpr size_t kMostLayouts = 1 << 14;  // bounds the memory of programs whose shapes never repeat

  struct Reader {
    Ref type, library;
    bool (*read)(const Reader&, PyObject* array, Header&);
    char* (*address)(const Reader&, PyObject* array);
    const DLPackExchange* exchange;
    Ref is_grad_enabled;
  };

  Arrays() { readers_.reserve(8); }  // more than arrays.py names, so that none ever moves

  const Reader* reader_for(PyObject* array) const {
    for (const Reader& reader : readers_) {
      if (reader.type == reinterpret_cast<PyObject*>(Py_TYPE(array))) return &reader;
    }
    return nullptr;
  }

  static Reader new_reader(PyObject* array, PyObject* library) {
    Reader reader = {reinterpret_cast<PyObject*>(Py_TYPE(array)), library};
    Ref name = attribute(library, NAME("name"));
    if (!PyUnicode_CompareWithASCIIString(name, "PyTorch")) {
      Ref capsule = attribute(reader.type, NAME("__dlpack_c_exchange_api__"));
      reader.exchange = static_cast<DLPackExchange*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
      if (!reader.exchange) throw Raised{};
      reader.is_grad_enabled = imported("torch", NAME("is_grad_enabled"));
      reader.read = read_torch, reader.address = torch_address;
    } else if (!PyUnicode_CompareWithASCIIString(name, "CuPy")) {
      reader.read = read_cupy, reader.address = cupy_address;
    } else {
      reader.read = read_numpy, reader.address = numpy_address;
    }
    return reader;
  }

  bool read_by_itself(PyObject* array, Header& header) const {
    const Reader* reader = reader_for(array);
    if (!reader) return false;
    bool is_numpy = reader->read == read_numpy;
    Ref theirs = is_numpy ? Ref(reinterpret_cast<PyObject*>(PyArray_DESCR(as_numpy(array)))) : attribute(array, NAME("dtype"));
    if (theirs != latest_.theirs) {
      PyObject* known = PyDict_GetItem(dtypes_, theirs);
      if (!known) return false;
      latest_ = {item(known, 0), to_signed(item(known, 1)), theirs};
    }
    header.library = reader->library, header.dtype = latest_.ours, header.itemsize = latest_.itemsize;
    return reader->read(*reader, array, header);
  }

  static PyArrayObject* as_numpy(PyObject* array) { return reinterpret_cast<PyArrayObject*>(array); }

  static char* numpy_address(const Reader&, PyObject* array) { return PyArray_BYTES(as_numpy(array)); }

  static char* cupy_address(const Reader&, PyObject* array) {
    return to_pointer<char>(attribute(attribute(array, NAME("data")), NAME("ptr")));
  }

  static char* torch_address(const Reader& reader, PyObject* array) {
    DLPackTensor tensor;
    if (reader.exchange->major_version != 1 || !reader.exchange->to_tensor) return nullptr;
    return reader.exchange->to_tensor(array, &tensor) ? (PyErr_Clear(), nullptr) : tensor.data + tensor.byte_offset;
  }

  static bool read_numpy(const Reader&, PyObject* object, Header& header) {
    PyArrayObject* array = as_numpy(object);
    header.data = PyArray_BYTES(array), header.gpu = -1, header.axes = PyArray_NDIM(array);
    header.writable = PyArray_FLAGS(array) & NPY_ARRAY_WRITEABLE;
    for (int axis = 0; axis < header.axes; ++axis) {
      header.shape[axis] = PyArray_DIM(array, axis), header.byte_strides[axis] = PyArray_STRIDE(array, axis);
    }
    return true;
  }

  static bool read_cupy(const Reader&, PyObject* array, Header& header) {
    Ref memory = attribute(array, NAME("data"));
    header.data = to_pointer<char>(attribute(memory, NAME("ptr")));
    header.gpu = to_signed(attribute(memory, NAME("device_id"))), header.writable = true;
    read_axes(attribute(array, NAME("shape")), attribute(array, NAME("strides")), header);
    return true;
  }

  static bool read_torch(const Reader& reader, PyObject* array, Header& header) {
    constexpr int32 kCpu = 1, kCuda = 2, kComplex = 5;
    if (reader.exchange->major_version != 1 || !reader.exchange->to_tensor) return false;
    // DLPack knows nothing of these three, which say that the bytes are not all there is to the tensor.
    if (is_true(attribute(array, NAME("requires_grad"))) && is_true(call(reader.is_grad_enabled))) return false;
    if (is_true(call_method(array, NAME("is_neg")))) return false;
    DLPackTensor tensor;
    if (reader.exchange->to_tensor(array, &tensor)) return PyErr_Clear(), false;
    if ((tensor.device_type != kCpu && tensor.device_type != kCuda) || tensor.axes > Header::kMostAxes) return false;

    header.data = tensor.data + tensor.byte_offset, header.axes = tensor.axes, header.writable = true;
    header.gpu = tensor.device_type == kCuda ? tensor.device_id : -1;
    for (int axis = 0; axis < tensor.axes; ++axis) {
      header.shape[axis] = tensor.shape[axis], header.byte_strides[axis] = tensor.strides[axis] * header.itemsize;
    }
    if (tensor.dtype_code == kComplex && is_true(call_method(array, NAME("is_conj")))) return false;
    // A tensor with no memory gives its offset for an address. Real memory seldom lies so low.
    int64 address = reinterpret_cast<int64>(header.data);
    if (address >> 40) return true;
    return address && address != to_signed(call_method(array, NAME("storage_offset"))) * header.itemsize;
  }

  static void read_axes(PyObject* shape, PyObject* byte_strides, Header& header) {
    header.axes = checked(PyTuple_Size(shape));
    if (header.axes > Header::kMostAxes) raise(PyExc_ValueError, "an array has more than 64 axes, which is the limit");
    for (int axis = 0; axis < header.axes; ++axis) {
      header.shape[axis] = to_signed(item(shape, axis)), header.byte_strides[axis] = to_signed(item(byte_strides, axis));
    }
  }

  Ref describe_;
  Ref dtypes_ = own(PyDict_New());  // from a library's own to ours and its size
  mutable struct {
    PyObject* ours;
    int64 itemsize;
    Ref theirs;
  } latest_ = {};  // of those dtypes
  std::vector<Reader> readers_;
  ByKey<Ref> layouts_;
};

}  // namespace allsum::runtime
