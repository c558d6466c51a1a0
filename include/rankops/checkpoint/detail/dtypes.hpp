// What safetensors calls the element types that C++ has too.
#pragma once

#include <bit>
#include <string_view>
#include <utility>

#include "rankops/core/element_type.hpp"

namespace rankops::detail {

static_assert(std::endian::native == std::endian::little, "checkpoints are little-endian");

inline constexpr std::pair<std::string_view, ElementType> dtype_names[] = {
    {"BOOL", element_type_of<bool>},         {"U8", element_type_of<std::uint8_t>},
    {"U16", element_type_of<std::uint16_t>}, {"U32", element_type_of<std::uint32_t>},
    {"U64", element_type_of<std::uint64_t>}, {"I8", element_type_of<std::int8_t>},
    {"I16", element_type_of<std::int16_t>},  {"I32", element_type_of<std::int32_t>},
    {"I64", element_type_of<std::int64_t>},  {"F16", element_type_of<Float16>},
    {"F32", element_type_of<float>},         {"F64", element_type_of<double>},
    {"BF16", element_type_of<BFloat16>}};

/// Empty for a type that is not stored.
constexpr std::string_view dtype_name(ElementType type) {
  for (const auto& [name, named] : dtype_names) {
    if (named == type) return name;
  }
  return {};
}

/// A name that we do not know gives a type of 0 bits.
constexpr ElementType type_named(std::string_view dtype) {
  for (const auto& [name, named] : dtype_names) {
    if (name == dtype) return named;
  }
  return {};
}

template <class T>
concept StoredElement = (!dtype_name(element_type_of<T>).empty());

}  // namespace rankops::detail
