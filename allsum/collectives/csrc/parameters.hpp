// Fill the structs of parameters.cuh. A plan does it once, and again for each call that has another length.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>

#include "collectives/algorithms/device/parameters.cuh"
#include "runtime/csrc/python.hpp"

namespace allsum::collectives {

using namespace python;
using uint128 = unsigned __int128;

inline uint64 divide_up(uint64 value, uint64 divisor) { return (value + divisor - 1) / divisor; }
inline uint64 round_up(uint64 value, uint64 step) { return divide_up(value, step) * step; }

// A signature's body is its count of axes, then its shape and its details. Each number is its length plus one, then
// its bits. So no number is all zeros, and zeros end the list. signature.py reads it.
constexpr int kAxesBits = 4, kLengthBits = 6;
constexpr int kAbridged = (1 << kAxesBits) - 1;  // no count of axes: the body is a checksum

// The fields that precede the body.
struct SignatureHead {
  uint64 bits;
  int width;

  std::optional<Signature> with(int axes, const int64* numbers, size_t count) const {
    if (axes >= kAbridged) return {};
    uint128 all = bits | uint128(axes) << width;
    for (size_t i = 0, used = width + kAxesBits; i < count; ++i) {
      int length = numbers[i] ? 64 - __builtin_clzll(numbers[i]) : 0;
      if (length + 1 >= 1 << kLengthBits || used + kLengthBits + length > 128) return {};
      all |= (uint128(numbers[i]) << kLengthBits | (length + 1)) << used;
      used += kLengthBits + length;
    }
    return Signature{uint64(all >> 64), uint64(all)};
  }
};

inline Signature to_signature(PyObject* words) { return {to_unsigned(item(words, 0)), to_unsigned(item(words, 1))}; }

inline Ref encode_signature(Arguments arguments) {
  SignatureHead head = {to_unsigned(arguments[0]), int(to_signed(arguments[1]))};
  std::vector<int64> numbers = to_numbers(arguments[3]);
  auto signature = head.with(to_signed(arguments[2]), numbers.data(), numbers.size());
  return signature ? tuple(number(signature->high), number(signature->low)) : Ref(Py_None);
}

// `Windows` of selection.py.
struct WindowRule {
  uint64 least_bytes, most_bytes, step_bytes, least_blocks, most_blocks;

  explicit WindowRule(PyObject* python) {
    least_bytes = to_unsigned(attribute(python, NAME("least_bytes")));
    most_bytes = to_unsigned(attribute(python, NAME("most_bytes")));
    step_bytes = to_unsigned(attribute(python, NAME("step_bytes")));
    least_blocks = to_unsigned(attribute(python, NAME("least_blocks")));
    most_blocks = to_unsigned(attribute(python, NAME("most_blocks")));
  }

  uint32 blocks_for(uint64 bytes) const { return std::clamp(divide_up(bytes, least_bytes), least_blocks, most_blocks); }

  // A window that gives each block the same number of steps.
  uint32 window_for(uint64 bytes, uint64 blocks) const {
    uint64 steps = std::max<uint64>(divide_up(bytes, blocks * most_bytes), 1);
    return round_up(std::max<uint64>(divide_up(bytes, blocks * steps), 1), step_bytes);
  }
};

// `Sizing` of selection.py.
class Sizing {
 public:
  explicit Sizing(PyObject* python) : windows_(attribute(python, NAME("windows"))) {
    for (Ref spans : {attribute(python, NAME("sends")), attribute(python, NAME("receives"))}) {
      for_items(spans, [&](PyObject* span) { spans_.push_back({to_unsigned(item(span, 0)), to_unsigned(item(span, 1))}); });
    }
    longest_ = to_unsigned(attribute(python, NAME("longest")));
    units_ = to_unsigned(attribute(python, NAME("units")));
    in_pieces_ = is_true(attribute(python, NAME("in_pieces")));
    if (Ref direct = optional(python, NAME("direct_windows"))) direct_windows_.emplace(direct);
  }

  size_t span_count() const { return spans_.size(); }
  bool is_direct() const { return direct_windows_.has_value(); }

  // What every span is a multiple of, up to a vector.
  uint64 grain_bytes(uint64 input_bytes) const {
    uint64 multiples = input_bytes | unit_bytes(input_bytes) | 16;
    return multiples & -multiples;
  }

  // Returns the number of blocks.
  uint32 fill(uint64 input_bytes, Extent& extent, Span* spans) const {
    uint64 unit = unit_bytes(input_bytes);
    for (Span span : spans_) {
      span = {span.offset * unit, span.bytes * unit};
      *spans++ = in_pieces_ ? clipped(span, input_bytes) : span;
    }
    extent.longest_bytes = in_pieces_ ? std::min(unit, input_bytes) : longest_ * unit;
    uint32 blocks = windows_.blocks_for(extent.longest_bytes);
    extent.window_bytes = windows_.window_for(extent.longest_bytes, blocks);
    extent.input_bytes = input_bytes;
    if (direct_windows_) {
      extent.direct_piece_bytes = piece_bytes(input_bytes);
      extent.direct_window_bytes = direct_windows_->window_for(extent.direct_piece_bytes, blocks);
    }
    return blocks;
  }

 private:
  static constexpr uint64 kLineBytes = 128;  // pieces start on cache lines and on steps, so the last ones may be short or empty

  uint64 piece_bytes(uint64 input_bytes) const {
    return round_up(divide_up(input_bytes, spans_.size() / 2), std::max(kLineBytes, windows_.step_bytes));
  }

  uint64 unit_bytes(uint64 input_bytes) const { return in_pieces_ ? piece_bytes(input_bytes) : units_ ? input_bytes / units_ : 1; }
  static Span clipped(Span span, uint64 end) { return {span.offset, std::min(span.bytes, end - std::min(span.offset, end))}; }

  WindowRule windows_;
  std::optional<WindowRule> direct_windows_;
  std::vector<Span> spans_;
  uint64 longest_, units_;
  bool in_pieces_;
};

inline Ref pack_extent(Arguments arguments) {
  Sizing sizing(arguments[0]);
  Extent extent = {};
  extent.signature = to_signature(arguments[2]);
  std::vector<Span> spans(sizing.span_count());
  uint32 blocks = sizing.fill(to_unsigned(arguments[1]), extent, spans.data());
  return tuple(number(blocks), bytes(&extent, sizeof extent), bytes(spans.data(), spans.size() * sizeof(Span)));
}

inline Ref pack_place(Arguments arguments) {
  std::vector<int64> workspaces = to_numbers(arguments[0]);
  uint32 rank = to_unsigned(arguments[1]), channels = to_unsigned(arguments[2]);
  Place place = {to_pointer<char>(item(arguments[0], rank)), to_pointer<char>(arguments[3]), to_pointer<Status>(arguments[4]),
                 to_pointer<uint64>(arguments[5]), 0, rank, channels, nullptr, nullptr};
  std::string packed(reinterpret_cast<char*>(&place), sizeof place);
  packed.append(reinterpret_cast<char*>(workspaces.data()), workspaces.size() * sizeof(int64));
  return bytes(packed.data(), packed.size());
}

inline Ref pack_message(Arguments arguments) {
  WindowRule windows(arguments[0]);
  Message message = {to_signature(arguments[1]), to_unsigned(arguments[2])};
  message.window_bytes = windows.window_for(message.bytes, windows.blocks_for(message.bytes));
  message.peer = to_unsigned(arguments[3]), message.sending = is_true(arguments[4]), message.after = to_signed(arguments[5]);
  return bytes(&message, sizeof message);
}

}  // namespace allsum::collectives
