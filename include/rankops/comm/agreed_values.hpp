// The named values on which the ranks of a call must agree, and the header that sums them up.
#pragma once

#include <bit>
#include <charconv>
#include <concepts>
#include <cstring>
#include <new>
#include <ostream>
#include <span>
#include <string_view>

#include "rankops/core/element_type.hpp"
#include "rankops/core/hash.hpp"
#include "rankops/core/shape.hpp"

namespace rankops::detail {

/// What a rank tells the others before any data. Its size is fixed, so that ranks can exchange it
/// however their calls differ.
struct CallHeader {
  std::uint64_t hash = 0;  // of the call's values
  Index count = 0;         // of those values
  bool refused = false;
  char name[95] = {};   // the start of a message about one value, if that was asked for
  char text[280] = {};  // that value, or why the rank refused the call
};

/// Eight letters at a time, because every collective call hashes its name.
inline std::uint64_t text_hash(std::string_view text) {
  std::uint64_t hash = text.size();
  std::uint64_t word = 0;
  for (; text.size() >= sizeof word; text.remove_prefix(sizeof word)) {
    std::memcpy(&word, text.data(), sizeof word);
    hash = mixed_bits(hash) + word;
  }
  word = 0;
  for (const char letter : text) word = word << 8U | static_cast<unsigned char>(letter);
  return mixed_bits(hash) + word;
}

template <class Piece>
std::uint64_t piece_hash(const Piece& piece) {
  if constexpr (std::integral<Piece>) {
    return static_cast<std::uint64_t>(piece);
  } else if constexpr (std::same_as<Piece, double>) {
    return std::bit_cast<std::uint64_t>(piece + 0.0);  // −0 is 0
  } else if constexpr (std::same_as<Piece, ElementType>) {
    return std::uint64_t{piece.bits} << 8U | static_cast<std::uint64_t>(piece.kind);
  } else if constexpr (std::convertible_to<const Piece&, std::string_view>) {
    return text_hash(piece);
  } else {
    std::uint64_t sum = 0;
    for (Index at = 0; const auto item : piece)
      sum += id_hash(static_cast<Index>(piece_hash(item)), at++);
    return sum;
  }
}

template <class Piece>
void print_piece(std::ostream& out, const Piece& piece) {
  if constexpr (std::same_as<Piece, double>) {  // with all the digits that tell it from another
    char digits[32];
    out << std::string_view(digits, std::to_chars(digits, std::end(digits), piece).ptr);
  } else if constexpr (std::same_as<Piece, std::span<const double>>) {
    for (const double& item : piece) print_piece(out << (&item == piece.data() ? "{" : ", "), item);
    out << '}';
  } else {
    out << std::boolalpha << piece;
  }
}

/// Prints as much as fits into `to`, which holds zeros. It needs no heap.
template <std::size_t Capacity, class... Pieces>
[[gnu::cold, gnu::noinline]] void print_into(char (&to)[Capacity], const Pieces&... pieces) {
  struct Buffer : std::streambuf {
    explicit Buffer(char* start) { setp(start, start + Capacity - 1); }
  } buffer(to);
  std::ostream out(&buffer);
  (print_piece(out, pieces), ...);
}

/// Takes a call's values one by one, and keeps none, so a call may list any number of them.
class AgreedValues {
 public:
  /// Sums up the first `limit` values in `header`. If there are that many, it prints the last.
  AgreedValues(CallHeader& header, Index limit) : header_(header), limit_(limit) {}

  /// `name` follows "ranks must agree on". The pieces make up the value, and each is an integer, a
  /// double, text, a `Shape`, an `ElementType` or a span of doubles.
  template <class... Pieces>
  void add(const char* name, const Pieces&... pieces) {
    if (header_.count == limit_) return;
    std::uint64_t hash = 0;
    ((hash = mixed_bits(hash + piece_hash(pieces))), ...);
    header_.hash += id_hash(static_cast<Index>(hash), header_.count);
    if (++header_.count < limit_) return;
    print_into(header_.name, name, ", but ");
    print_into(header_.text, pieces...);
  }

  /// Each id is a value of its own, so that a message can give its position.
  void add_ids(std::span<const Index> ids) {
    ids = ids.first(to_size(lesser(std::ssize(ids), limit_ - header_.count)));
    header_.hash += piece_hash(ids);
    header_.count += std::ssize(ids);
    if (ids.empty() || header_.count < limit_) return;
    print_into(header_.name, "the ids, but at position ", ids.size() - 1, ' ');
    print_into(header_.text, ids.back());
  }

 private:
  CallHeader& header_;
  Index limit_;
};

/// A function that lists a call's values, held without the heap. It may run several times, and must
/// not throw. Where a list's length can vary, it must come last or follow its length.
class ValueList {
 public:
  static constexpr std::size_t capacity = 96;

  ValueList() = default;

  template <std::invocable<AgreedValues&> List>
    requires(sizeof(List) <= capacity && std::is_trivially_copy_constructible_v<List>)
  ValueList(const List& list)
      : run_([](const std::byte* held, AgreedValues& values) {
          (*std::launder(reinterpret_cast<const List*>(held)))(values);
        }) {
    new (held_) List(list);
  }

  void operator()(AgreedValues& values) const {
    if (run_ != nullptr) run_(held_, values);
  }

 private:
  void (*run_)(const std::byte*, AgreedValues&) = nullptr;
  alignas(Index) std::byte held_[capacity] = {};
};

/// The values of a collective operator: the type and shape of the tensor that is whole on each
/// rank.
template <class T>
ValueList whole_tensor(const Shape& shape) {
  return [shape](AgreedValues& values) {
    values.add("the element type", element_type_of<T>);
    values.add("the whole tensor's shape", shape);
  };
}

}  // namespace rankops::detail
