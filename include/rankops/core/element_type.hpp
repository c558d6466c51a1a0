// An element's type as a value, for code that learns it only at run time: ids, the ranks' headers,
// checkpoints and DLPack.
#pragma once

#include <concepts>
#include <cstdint>
#include <ostream>
#include <type_traits>

#include "rankops/core/element.hpp"
#include "rankops/core/index.hpp"

namespace rankops::detail {

/// The numbers are DLPack's type codes.
enum class ElementKind : std::uint8_t {
  signed_int = 0,
  unsigned_int = 1,
  real = 2,
  opaque = 3,
  bfloat = 4,
  complex = 5,
  boolean = 6
};

/// Types of one kind and size, such as `long` and `long long`, are the same to us.
struct ElementType {
  ElementKind kind = ElementKind::opaque;
  std::uint32_t bits = 0;

  constexpr Index bytes() const { return bits / 8; }
  bool operator==(const ElementType&) const = default;
};

template <class T>
constexpr ElementKind element_kind() {
  if (half_format<T> == HalfFormat::bf16) return ElementKind::bfloat;
  if (RealElement<T>) return ElementKind::real;
  if (std::same_as<T, bool>) return ElementKind::boolean;
  if (std::signed_integral<T>) return ElementKind::signed_int;
  return std::integral<T> ? ElementKind::unsigned_int : ElementKind::opaque;
}

template <class T>
inline constexpr ElementType element_type_of{element_kind<std::remove_const_t<T>>(), 8 * sizeof(T)};

/// Such as "float32".
inline std::ostream& operator<<(std::ostream& out, ElementType type) {
  constexpr const char* kinds[] = {"int", "uint", "float", "bits", "bfloat", "complex", "bool"};
  const int code = static_cast<int>(type.kind);
  if (type.kind > ElementKind::boolean) return out << "code " << code << ", bits " << type.bits;
  return out << kinds[code] << type.bits;
}

}  // namespace rankops::detail
