// manifest.json, which says which files make up a checkpoint. docs/checkpoint-format.md defines it.
#pragma once

#include "rankops/checkpoint/detail/safetensors.hpp"

namespace rankops::detail {

inline constexpr const char* manifest_name = "manifest.json";

/// A kind of directory.
struct Format {
  const char* name;
  const char* noun;
  Index version;  // the one that we write, and the last that we read
};

inline constexpr Format checkpoint_format{"rankops-checkpoint", "checkpoint", 1};

/// Starts the name of every other file that a save makes, and of all that it may remove.
inline constexpr std::string_view reserved_prefix = "rankops-save-";

inline constexpr Index most_parts = Index{1} << 18U;

struct Manifest {
  /// The file that one rank wrote.
  struct Part {
    std::string file;
    Index bytes = 0;
    std::string checksum;
  };

  struct Tensor {
    std::string type;
    Shape shape;  // of the whole
    std::optional<int> sharded_axis;
  };

  struct Table {
    std::string type;
    Index width = 0;
    std::string optimizer;
    std::optional<Index> rows{};  // of all ranks; only in a feed
  };

  std::vector<Part> parts;
  std::map<std::string, Tensor> tensors;
  std::map<std::string, Table> tables;
  NameSample names;  // of one that was read: also of the entries that it left out
};

/// add_more(json) adds the members that only this format has.
inline std::string manifest_text(const Path& path, const Format& format, const Manifest& manifest,
                                 const std::function<void(Json&)>& add_more = {}) {
  JsonTree tree;
  Json& json = tree.root;
  json["format"] = format.name;
  json["version"] = format.version;
  if (add_more) add_more(json);
  Json& parts = json["parts"] = Json::value_t::array;
  for (const Manifest::Part& part : manifest.parts) {
    Json& described = parts.emplace_back(Json::value_t::object);
    described["file"] = part.file;
    described["bytes"] = part.bytes;
    described["xxh3"] = part.checksum;
  }
  Json& tensors = add_object(json, "tensors");
  for (const auto& [name, tensor] : manifest.tensors) {
    Json& described = add_object(tensors, name);
    described["dtype"] = tensor.type;
    add_list(described, "shape", tensor.shape);
    if (tensor.sharded_axis) described["sharded_axis"] = *tensor.sharded_axis;
  }
  Json& tables = add_object(json, "tables");
  for (const auto& [name, table] : manifest.tables) {
    Json& described = add_object(tables, name);
    described["dtype"] = table.type;
    described["width"] = table.width;
    described["optimizer"] = table.optimizer;
    if (table.rows) described["rows"] = *table.rows;
  }
  std::string text = json.dump(2) + '\n';
  if (std::ssize(text) > most_json_bytes) {
    refuse_file(path, "it would have ", text.size(), " bytes, past the limit of 10^8");
  }
  return text;
}

inline std::string read_manifest_text(const Path& path) {
  const File file = File::to_read(path);
  const Index bytes = file.fingerprint().bytes;
  if (bytes > most_json_bytes)
    refuse_file(path, "it has ", bytes, " bytes, past the limit of 10^8");
  return file.read_text(0, bytes);
}

/// Refuses a manifest that is not ours, or of a version that we cannot read. It looks at nothing
/// else, because a later version may change all the rest.
inline void require_known_format(const Path& path, const Format& format, std::string_view text) {
  std::string name;
  Index version = 0;
  const auto choose = [](const std::string& member) {
    return member == "format" || member == "version" ? Take::whole : Take::nothing;
  };
  JsonMembers::read(path, text, choose, [&](const std::string& member, const JsonValue& value) {
    if (member == "format" && value.json.is_string()) value.json.get_to(name);
    if (member == "version" && JsonValue::is_count(value.json)) value.json.get_to(version);
  });
  if (name != format.name) {
    refuse_file(path, "it is not the manifest of a rankops ", format.noun, ", whose \"format\" is ",
                in_quotes(format.name));
  }
  if (version == 0) refuse_file(path, "its \"version\" must be a whole number, from 1");
  if (version > format.version) {
    refuse_file(path, "it has format version ", version, ", which is newer than version ",
                format.version, ", the last that this release of rankops reads");
  }
}

inline Manifest::Part part_from(const JsonValue& value) {
  Manifest::Part part{value.text("file"), value.count("bytes"), value.text("xxh3")};
  if (!part.file.starts_with(reserved_prefix) || part.file.size() > 255 ||
      part.file.find_first_of(std::string_view("/\\\0", 3)) != std::string::npos) {
    value.refuse("file", "must be a name inside the directory that starts with ",
                 in_quotes(reserved_prefix), ", but is ", in_quotes(part.file));
  }
  if (part.checksum.size() != 16) value.refuse("xxh3", "must have 16 digits");
  return part;
}

inline Manifest::Tensor tensor_from(const JsonValue& value) {
  Manifest::Tensor tensor{value.text("dtype"), shape_from(value), {}};
  if (!value.json.contains("sharded_axis")) return tensor;
  const Index axis = value.count("sharded_axis");
  if (axis >= tensor.shape.ndim()) value.refuse("sharded_axis", "is no axis of its shape");
  tensor.sharded_axis = static_cast<int>(axis);
  return tensor;
}

inline Manifest parse_manifest(const Path& path, const Format& format, std::string_view text,
                               const Wanted& wanted) {
  require_known_format(path, format, text);
  Manifest manifest;
  const auto choose = [](const std::string& member) {
    const bool known = member == "parts" || member == "tensors" || member == "tables";
    return known ? Take::each_inside : Take::nothing;
  };
  const auto visit = [&](const std::string& member, const JsonValue& value) {
    const std::string& name = value.name;
    if (member == "parts") {
      if (std::ssize(manifest.parts) == most_parts)
        refuse_file(path, "it has more than 262144 parts");
      return manifest.parts.push_back(part_from(value));
    }
    manifest.names.note(name);
    if (!wanted(name)) return;
    if (manifest.tensors.contains(name) || manifest.tables.contains(name)) {
      value.refuse("name", "is listed twice");
    }
    if (member == "tensors") {
      manifest.tensors[name] = tensor_from(value);
    } else {
      manifest.tables[name] = {value.text("dtype"), value.count("width"), value.text("optimizer")};
      if (value.json.contains("rows")) manifest.tables[name].rows = value.count("rows");
    }
  };
  JsonMembers::read(path, text, choose, visit);
  if (manifest.parts.empty()) refuse_file(path, "it lists no \"parts\"");
  return manifest;
}

}  // namespace rankops::detail
