// The header of a safetensors file: its length in 8 bytes, and JSON that places each tensor.
#pragma once

#include <algorithm>
#include <deque>
#include <map>

#include "rankops/checkpoint/detail/entries.hpp"
#include "rankops/checkpoint/detail/json.hpp"

namespace rankops::detail {

inline constexpr Index length_bytes = 8;

/// "F32 [2, 3]"
inline std::string described(std::string_view type, const Shape& shape) {
  std::ostringstream text;
  text.exceptions(std::ios::badbit);
  text << (type_named(type).bits > 0 ? std::string(type) : in_quotes(type)) << ' ' << shape;
  return text.str();
}

/// As in a `View`, the product of the extents other than 0 must fit even if the tensor is empty.
inline Index bytes_from(const JsonValue& tensor, Index element_bytes) {
  const auto product = [&](Index a, Index b) {
    if (!product_fits(a, b)) tensor.refuse("shape", "overflows: its size does not fit in 63 bits");
    return a * b;
  };
  const std::vector<Index> extents = tensor.counts("shape");
  Index size = 1;
  for (const Index extent : extents) size = product(size, greater(extent, 1));
  return std::ranges::count(extents, 0) > 0 ? 0 : product(size, element_bytes);
}

inline Shape shape_from(const JsonValue& tensor) {
  bytes_from(tensor, 1);
  if (tensor.at("shape").size() > max_ndim) tensor.refuse("shape", "has more axes than our 9");
  return tensor.counts("shape");
}

/// Which part of a checkpoint a file says that it is: "0 of 3".
inline constexpr const char* part_label_name = "rankops.part";

inline std::string part_label(Index part, Index parts) {
  return std::to_string(part) + " of " + std::to_string(parts);
}

/// What follows the names of the tensors of waiting keys. A part without any has no such note.
inline constexpr const char* waiting_tag_name = "rankops.waiting_tag";

/// The members of a header's `__metadata__`.
using Notes = std::map<std::string, std::string>;

/// A tensor to be written.
struct OutgoingTensor {
  using Append = std::function<void(const void* bytes, Index count)>;

  std::string name;
  ElementType type;
  Shape shape;
  std::function<void(const Append&)> write;
};

/// All that comes before the data of these tensors, which follows in their order.
inline std::string safetensors_header(const Path& path, const std::vector<OutgoingTensor>& tensors,
                                      const Notes& notes) {
  JsonTree header;
  Json& metadata = add_object(header.root, metadata_name);
  for (const auto& [name, text] : notes) metadata[name] = text;
  Index end = 0;
  for (const OutgoingTensor& tensor : tensors) {
    const Index begin = end;
    const Index bytes = row_major(tensor.shape).size * tensor.type.bytes();
    if (bytes > max_index - end) refuse_file(path, "its size would not fit in 63 bits");
    end += bytes;
    Json& described = add_object(header.root, tensor.name);
    described["dtype"] = dtype_name(tensor.type);
    add_list(described, "shape", tensor.shape);
    add_list(described, "data_offsets", {begin, end});
  }
  std::string text = header.root.dump();
  const Index length = round_up(std::ssize(text), length_bytes);  // so that the data is aligned
  if (length > most_json_bytes) {
    refuse_file(path, "its header would have ", length, " bytes, past the limit of 10^8");
  }
  text.resize(to_size(length), ' ');
  return text.insert(0, reinterpret_cast<const char*>(&length), length_bytes);
}

/// A tensor in a file.
struct StoredTensor {
  std::string type;
  Shape shape;
  Index offset = 0;  // from the start of the file
};

/// Which of the names in a file its reader keeps.
using Wanted = std::function<bool(std::string_view name)>;

inline bool any_name(std::string_view /*name*/) { return true; }
inline bool no_name(std::string_view /*name*/) { return false; }

/// A header that was checked against its file.
class SafetensorsHeader {
 public:
  SafetensorsHeader(const File& file, Index file_bytes, const Wanted& wanted) {
    const Path& path = file.path();
    const Index length = read_length(file, file_bytes);
    const Index start = length_bytes + length;
    std::deque<Span> spans;
    const auto choose = [](const std::string& member) {
      return member == metadata_name ? Take::each_inside : Take::whole;
    };
    const auto visit = [&](const std::string& member, const JsonValue& value) {
      const std::string& name = value.name;
      if (member == metadata_name) {
        if (name != part_label_name && name != waiting_tag_name) return;
        if (!value.json.is_string()) value.refuse("value", "must be a string");
        value.json.get_to(name == part_label_name ? label : waiting_tag.emplace());
        return;
      }
      const Span span = span_of(value, file_bytes - start);
      spans.push_back(span);
      names.note(name);
      if (!wanted(name)) return;
      StoredTensor tensor{value.text("dtype"), shape_from(value), start + span.first};
      if (!tensors.emplace(name, std::move(tensor)).second) value.refuse("name", "is listed twice");
    };
    JsonMembers::read(path, file.read_text(length_bytes, length), choose, visit);
    require_tiling(path, spans, file_bytes - start);
  }

  std::map<std::string, StoredTensor> tensors;
  NameSample names;
  std::string label;  // empty in a file of another program's
  std::optional<std::string> waiting_tag;

 private:
  using Span = std::pair<Index, Index>;  // of the data after the header

  static Index read_length(const File& file, Index file_bytes) {
    std::uint64_t length = 0;
    file.read(0, &length, length_bytes);
    if (length > to_size(most_json_bytes)) {
      refuse_file(file.path(),
                  "it is no safetensors file, or a damaged one: its header would have ", length,
                  " bytes, past the limit of 10^8");
    }
    if (static_cast<Index>(length) > file_bytes - length_bytes) {
      refuse_file(file.path(), "it is cut short: it has ", file_bytes,
                  " bytes, but its header alone has ", length);
    }
    return static_cast<Index>(length);
  }

  // Of a type that we lack, the size cannot be checked, but the tensor is never read either.
  static Span span_of(const JsonValue& tensor, Index data_bytes) {
    constexpr const char* offsets = "data_offsets";
    const Index element_bytes = type_named(tensor.text("dtype")).bytes();
    const Index bytes = bytes_from(tensor, greater(element_bytes, 1));
    const std::vector<Index> ends = tensor.counts(offsets);
    if (ends.size() != 2 || ends[0] > ends[1]) {
      tensor.refuse(offsets, "must be a start and then an end");
    }
    if (ends[1] > data_bytes) {
      tensor.refuse(offsets, "leave the file, which may be cut short: they end at ", ends[1],
                    ", and its data at ", data_bytes);
    }
    if (element_bytes > 0 && ends[1] - ends[0] != bytes) {
      tensor.refuse(offsets, "span ", ends[1] - ends[0], " bytes, but its shape and type need ",
                    bytes);
    }
    return {ends[0], ends[1]};
  }

  static void require_tiling(const Path& path, std::deque<Span>& spans, Index data_bytes) {
    spans.emplace_back(data_bytes, data_bytes);
    std::sort(spans.begin(), spans.end());
    Index covered = 0;
    for (const auto& [begin, end] : spans) {
      if (begin < covered) refuse_file(path, "two tensors overlap at byte ", begin, " of its data");
      if (begin > covered) refuse_file(path, "no tensor holds byte ", covered, " of its data");
      covered = end;
    }
  }
};

}  // namespace rankops::detail
