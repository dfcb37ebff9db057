// One communicator's calls: whose turn it is, and which were made. health/state.py derives from `Calls`.
// The GIL guards all of it, and no Python runs between taking a turn and making sure that it will be given back.
#pragma once

#include <algorithm>
#include <optional>
#include <unordered_map>

#include "collectives/algorithms/device/parameters.cuh"
#include "collectives/csrc/tracer.hpp"
#include "runtime/csrc/python.hpp"

namespace allsum::collectives {

using namespace python;

// Where the user made a call: the innermost frame outside the libraries that passed it on.
struct Site {
  Ref code, instruction;
  bool in_handler = false;

  // Set while this thread runs a call that the user made on another.
  static inline thread_local const Site* adopted = nullptr;

  static Site of_caller() {
    if (adopted) return *adopted;
    for (Ref frame = frame_of_caller(); frame; frame = optional(frame, NAME("f_back"))) {
      auto* known_frame = reinterpret_cast<PyFrameObject*>(static_cast<PyObject*>(frame));
      Ref code = own(reinterpret_cast<PyObject*>(PyFrame_GetCode(known_frame)));
      if (Role role = role_of(code); role != kLibrary) {
        return {code, attribute(frame, NAME("f_lasti")), role == kHandler && ask(NAME("is_in_signal_handler"))};
      }
    }
    return {};
  }

  Ref to_python() const { return code ? tuple(code, instruction) : Ref(Py_None); }
  static Ref caller(Arguments) { return of_caller().to_python(); }
  static Ref is_background(Arguments) { return boolean(adopted); }

 private:
  // Looking for a signal handler means walking the whole stack. So only code that was first met in one is suspected.
  enum Role { kLibrary, kUser, kHandler };

  // The innermost frame is always allsum's own. Skipping it spares Python making an object for it.
  static Ref frame_of_caller() {
    static Ref &frame_at = *new Ref, &depth = *new Ref;
    if (!frame_at) depth = number(1), frame_at = imported("sys", NAME("_getframe"));
    PyObject* frame = PyObject_CallFunctionObjArgs(frame_at, static_cast<PyObject*>(depth), nullptr);
    return frame ? own(frame) : (PyErr_Clear(), Ref());
  }

  template <class... Objects> static bool ask(PyObject* function, const Objects&... arguments) {
    return is_true(call(imported("allsum.collectives.health.history", function), arguments...));
  }

  static Role role_of(PyObject* code) {
    constexpr size_t kMostCodes = 4096;
    static auto& known = *new std::unordered_map<PyObject*, std::pair<Ref, Role>>;
    if (auto found = known.find(code); found != known.end()) return found->second.second;
    Role role = !ask(NAME("is_users"), code) ? kLibrary : ask(NAME("is_in_signal_handler")) ? kHandler : kUser;
    if (known.size() >= kMostCodes) known.clear();
    known[code] = {code, role};
    return role;
  }
};

// What a call needs for itself. Calls that share no resource may run side by side. None at all means everything.
using Resources = std::vector<int64>;

class Calls : public Object<Calls> {
 public:
  // A call's place in the queue. It has its turn once no earlier one needs the same.
  class Claim {
   public:
    // One that is only `reserved` belongs to no thread, until one takes it.
    Claim(Calls& calls, const Resources& resources, bool reserved = false) : calls_(calls), resources_(resources) {
      if (calls.own_claim()) call_method(calls.self(), NAME("refuse_nested"));
      calls.claims_.push_back(this);
      if (!reserved) take();
    }
    Claim(const Claim&) = delete;
    ~Claim() {
      if (calls_.tracer_) calls_.tracer_->end(traced_serial_);
      leave();
    }

    void take() {
      thread_ = PyThread_get_thread_ident();
      while (!has_turn()) {
        without_gil([] { return usleep(kPollMicroseconds); });
        if (PyErr_CheckSignals()) {
          leave();
          throw Raised{};
        }
      }
    }

   private:
    friend Calls;
    static constexpr int kPollMicroseconds = 50;

    void leave() { calls_.claims_.erase(std::remove(calls_.claims_.begin(), calls_.claims_.end(), this), calls_.claims_.end()); }

    bool has_turn() const {
      for (const Claim* earlier : calls_.claims_) {
        if (earlier == this) break;
        const Resources &ours = resources_, &theirs = earlier->resources_;
        if (ours.empty() || theirs.empty()) return false;
        if (std::find_first_of(ours.begin(), ours.end(), theirs.begin(), theirs.end()) != ours.end()) return false;
      }
      return true;
    }

    Calls& calls_;
    const Resources& resources_;
    unsigned long thread_ = 0;
    uint64 traced_serial_ = 0;
  };

  Ref init(Arguments) { return Py_None; }

  // Note a call, unless the communicator refuses it, and return its serial. Without a description, the signature is one.
  uint64 enter(PyObject* transport, PyObject* description, Signature signature, bool collective, const Summary& summary) {
    if (alert_) call_method(self(), NAME("admit"), boolean(collective));
    Site site = Site::of_caller();
    uint32 label = tracer_ ? tracer_->label(summary, transport, site.code, site.instruction) : 0;
    if (collective) in_handler_ = site.in_handler;
    bool continues = collective && std::exchange(continuing_, false), captured = summary.captured;
    collectives_ += collective && !continues;
    if (is_counting_ && !captured) add_to_totals(summary, continues);
    Entry entry = {++serial_, collective ? collectives_ : 0, transport, description, signature, std::move(site)};
    if (tracer_) trace(entry, label, summary);
    has_captured_ |= captured;
    if (captured && captured_.size() < kMostCaptured) captured_.emplace(entry.serial, entry);
    size_t index = (entry.serial - 1) % kDepth;
    if (index >= recent_.size()) recent_.resize(index + 1);
    std::swap(recent_[index], entry);
    return serial_;
  }

  // Of the latest collective. It pairs only with calls that their ranks made in a signal handler too.
  bool in_handler() const { return in_handler_; }

  // Null unless calls are traced.
  const Tracer* tracer() const { return tracer_ ? &*tracer_ : nullptr; }

  bool is_counting() const { return is_counting_; }
  Ref stop_counting(Arguments) { return is_counting_ = false, Py_None; }

  // The word that a captured call's kernel is to add to, or null.
  uint64* count_replays(const Summary& summary, PyObject* stream, bool has_kernel) {
    if (!is_counting_) return nullptr;
    return to_pointer<uint64>(call_method(self(), NAME("count_replays"), summary.operation, number(summary.bytes), stream, boolean(has_kernel)));
  }

  Ref python_enter(Arguments arguments) {
    Ref operation = Summary::operation_of(arguments[1]);
    uint64 bytes = arguments.size > 3 ? to_unsigned(arguments[3]) : 0;
    Summary summary = {operation, Py_None, bytes, arguments.size > 4 && is_true(arguments[4])};
    return number(enter(arguments[0], arguments[1], {}, is_true(arguments[2]), summary));
  }

  Ref totals(Arguments) {
    std::vector<Total> totals = totals_;
    return tuple_of(totals.size(), [&](size_t i) { return tuple(totals[i].operation, number(totals[i].calls), number(totals[i].bytes)); });
  }

  Ref set_tracer(Arguments arguments) { return arguments.size ? void(tracer_.emplace(arguments)) : tracer_.reset(), Py_None; }

  Ref trace_wait(Arguments arguments) {
    const Claim* claim = tracer_ ? own_claim() : nullptr;
    if (Timing* timing = claim ? tracer_->timing(claim->traced_serial_) : nullptr) {
      timing->waited_ns += to_unsigned(arguments[0]), timing->last_rank = to_signed(arguments[1]) + 1;
    }
    return Py_None;
  }

  Ref python_in_handler(Arguments) { return boolean(in_handler_); }
  Ref alert(Arguments) { return alert_ = true, Py_None; }
  Ref continue_call(Arguments) { return continuing_ = true, Py_None; }
  Ref count(Arguments) { return number(collectives_); }
  Ref serial(Arguments) { return number(serial_); }
  Ref has_captured(Arguments) { return boolean(has_captured_); }
  Ref is_nested(Arguments) { return boolean(own_claim()); }
  Ref forget_turns(Arguments) { return claims_.clear(), Py_None; }

  Ref entry(Arguments arguments) {
    uint64 serial = to_unsigned(arguments[0]);
    auto captured = captured_.find(serial);
    bool is_recent = serial && serial <= serial_ && serial_ - serial < kDepth;
    if (!is_recent && captured == captured_.end()) return Py_None;
    Entry entry = is_recent ? recent_[(serial - 1) % kDepth] : captured->second;
    Ref description = entry.description ? entry.description : tuple(number(entry.signature.high), number(entry.signature.low));
    return tuple(number(entry.number), entry.transport, description, entry.site.to_python());
  }

 private:
  static constexpr size_t kDepth = 2048;  // more calls than the driver lets a host enqueue ahead of its GPU
  static constexpr size_t kMostCaptured = 1 << 16;

  struct Entry {
    uint64 serial, number;
    Ref transport, description;
    Signature signature;
    Site site;
  };

  struct Total {
    Ref operation;
    uint64 calls, bytes;
  };

  // This thread's, or null.
  Claim* own_claim() const {
    auto is_own = [](const Claim* claim) { return claim->thread_ == PyThread_get_thread_ident(); };
    auto found = std::find_if(claims_.begin(), claims_.end(), is_own);
    return found == claims_.end() ? nullptr : *found;
  }

  void add_to_totals(const Summary& summary, bool continues) {
    auto total = std::find_if(totals_.begin(), totals_.end(), [&](const Total& each) { return each.operation == summary.operation; });
    if (total == totals_.end()) total = totals_.insert(total, {summary.operation, 0, 0});
    total->calls += !continues, total->bytes += summary.bytes;
  }

  // The call ends when its turn does.
  void trace(const Entry& entry, uint32 label, const Summary& summary) {
    Claim* claim = own_claim();
    tracer_->start(entry.serial, entry.number, label, summary);
    tracer_->end(claim ? std::exchange(claim->traced_serial_, entry.serial) : entry.serial);
  }

  std::vector<Claim*> claims_;
  std::vector<Total> totals_;  // but for graphs, whose replays the GPU counts
  std::optional<Tracer> tracer_;
  std::vector<Entry> recent_;
  std::unordered_map<uint64, Entry> captured_;  // a graph may replay them at any time
  uint64 serial_ = 0, collectives_ = 0;
  bool alert_ = false, continuing_ = false, has_captured_ = false, in_handler_ = false, is_counting_ = true;
};

// A `Claim` as a context manager.
class Turn : public Object<Turn> {
 public:
  Ref init(Arguments arguments) {
    calls_ = arguments[0], resources_ = to_numbers(arguments[1]);
    return Py_None;
  }

  Ref take(Arguments) { return claim_.emplace(Calls::of(calls_), resources_), Py_None; }
  Ref give_back(Arguments) { return claim_.reset(), Py_None; }

 private:
  Ref calls_;
  Resources resources_;
  std::optional<Calls::Claim> claim_;
};

}  // namespace allsum::collectives
