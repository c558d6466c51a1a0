// What nlohmann/json does not do itself: keep to our limits on a file that nobody vouches for, and
// survive a failed allocation. Its own `parse` builds the whole tree, and allocates to destroy it.
#pragma once

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>
#include <vector>

#include "rankops/checkpoint/detail/file.hpp"
#include "rankops/core/shape.hpp"

namespace rankops::detail {

using Json = nlohmann::json;

/// The longest manifest, and safetensors' own limit on a header.
inline constexpr Index most_json_bytes = 100'000'000;

RANKOPS_COMPILED_ONCE std::string in_quotes(std::string_view text) {
  constexpr std::size_t most = 200;
  return Json(text.substr(0, most)).dump(-1, ' ', false, Json::error_handler_t::replace) +
         (text.size() > most ? "..." : "");
}

RANKOPS_COMPILED_ONCE bool is_utf8(std::string_view text) {
  try {
    return !Json(text).dump().empty();
  } catch (const Json::type_error&) {
    return false;
  }
}

/// Owns a JSON value. The library allocates when it destroys one that is not empty, which would end
/// a program that has run out of memory, so this empties it from the leaves up.
struct JsonTree {
  JsonTree() = default;
  JsonTree(const JsonTree&) = delete;
  JsonTree& operator=(const JsonTree&) = delete;
  ~JsonTree() { empty(root); }

  static void empty(Json& value) noexcept {
    if (!value.is_structured()) return;
    for (Json& inner : value) empty(inner);
    value.clear();
  }

  Json root = Json::value_t::object;
};

inline Json& add_object(Json& parent, const std::string& name) {
  return parent[name] = Json::value_t::object;
}

inline void add_list(Json& parent, const char* name, const Shape& counts) {
  Json& list = parent[name] = Json::value_t::array;
  for (const Index count : counts) list.push_back(count);
}

/// A small value from a file, under its name there. The library would turn −1 or 2.5 into a count,
/// and its errors do not name the field.
struct JsonValue {
  static bool is_count(const Json& value) {
    return value.is_number_unsigned() && value.get<std::uint64_t>() <= to_size(max_index);
  }

  const Json& at(const char* field) const {
    if (json.contains(field)) return json[field];
    refuse_file(file, in_quotes(name), " must be an object with ", in_quotes(field));
  }

  std::string text(const char* field) const {
    if (!at(field).is_string()) refuse(field, "must be a string");
    return at(field).get<std::string>();
  }

  Index count(const char* field) const {
    if (!is_count(at(field))) refuse(field, "must be a whole number in [0, 2^63)");
    return at(field).get<Index>();
  }

  std::vector<Index> counts(const char* field) const {
    const Json& list = at(field);
    if (list.is_array() && std::all_of(list.begin(), list.end(), is_count)) {
      return list.get<std::vector<Index>>();
    }
    refuse(field, "must be a list of whole numbers in [0, 2^63)");
  }

  template <class... Pieces>
  [[noreturn]] void refuse(const char* field, const Pieces&... rule) const {
    refuse_file(file, "the ", field, " of ", in_quotes(name), ' ', rule...);
  }

  const Path& file;
  const std::string& name;
  const Json& json;
};

/// What to do with a member of a file's outermost object.
enum class Take : std::uint8_t { nothing, whole, each_inside };

/// Gets the events of the library's parser, and builds only the one value that is being taken.
class JsonMembers {
 public:
  using Choose = Take (*)(const std::string& member);
  using Visit = std::function<void(const std::string& member, const JsonValue& taken)>;

  /// Visits what `choose` takes from the object in `text`, which is from `file`.
  static void read(const Path& file, std::string_view text, Choose choose, const Visit& visit) {
    JsonMembers members(file, choose, visit);
    text = text.substr(0, text.find_last_not_of(' ') + 1);
    Json::sax_parse(Cursor{text.data(), &members}, Cursor{text.data() + text.size(), &members},
                    &members);
  }

  bool null() { return scalar({}); }
  bool boolean(bool value) { return scalar(value); }
  bool number_integer(std::int64_t value) { return token() && scalar(value); }
  bool number_unsigned(std::uint64_t value) { return token() && scalar(value); }
  bool number_float(double value, const std::string& /*text*/) { return token() && scalar(value); }
  bool string(std::string& value) { return token() && scalar(std::move(value)); }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(Json::value_t::object); }
  bool start_array(std::size_t /*size*/) { return open(Json::value_t::array); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(std::string& text) {
    if (depth_ == 1) take_ = choose_(member_ = text);
    (open_.empty() ? name_ : key_) = std::move(text);
    return token();
  }

  bool parse_error(std::size_t /*at*/, const std::string& /*token*/, const Json::exception& error) {
    const std::string_view cause = std::string_view(error.what()).substr(0, 250);
    refuse_file(file_, "its JSON is not valid: ", cause.substr(0, cause.find("; last read")));
  }

 private:
  static constexpr int most_depth = 16;
  static constexpr Index most_values = 1024;                  // in one that is taken
  static constexpr Index most_taken_bytes = Index{1} << 20U;  // likewise
  static constexpr Index most_token_bytes = Index{8} << 20U;

  // The parser keeps all that it has read since a string or a number began, and on an error makes
  // several copies of it. This stops it before that grows large.
  struct Cursor {
    using iterator_category = std::input_iterator_tag;
    using value_type = char;
    using difference_type = std::ptrdiff_t;
    using pointer = const char*;
    using reference = const char&;

    const char& operator*() const { return *at; }
    bool operator==(const Cursor&) const = default;

    Cursor& operator++() {
      ++at;
      if (++owner->bytes_read_ - owner->token_end_ > most_token_bytes) {
        refuse_file(owner->file_, "its JSON has a string or a gap of more than 8 MiB");
      }
      return *this;
    }

    const char* at;
    JsonMembers* owner;
  };

  JsonMembers(const Path& file, Choose choose, const Visit& visit)
      : file_(file), choose_(choose), visit_(visit) {}

  bool token() {
    token_end_ = bytes_read_;
    return true;
  }

  // The depth of the values that are taken.
  int taken_depth() const { return take_ == Take::each_inside ? 2 : 1; }
  bool taking() const { return take_ != Take::nothing && depth_ >= taken_depth(); }

  Json& place(Json&& value) {
    if (open_.empty()) {
      values_ = 0;
      taken_start_ = bytes_read_;
      JsonTree::empty(taken_.root);
      return taken_.root = std::move(value);
    }
    if (++values_ > most_values || bytes_read_ - taken_start_ > most_taken_bytes) {
      refuse_file(file_, "the description of ", in_quotes(name_), " is too long");
    }
    Json& parent = *open_.back();
    if (parent.is_array()) return parent.emplace_back(std::move(value));
    if (parent.contains(key_)) {
      refuse_file(file_, in_quotes(name_), " has ", in_quotes(key_), " twice");
    }
    return parent[key_] = std::move(value);
  }

  void deliver_if_complete() {
    if (open_.empty()) visit_(member_, {file_, name_, taken_.root});
  }

  bool scalar(Json&& value) {
    if (depth_ == 0) refuse_file(file_, "its JSON is not an object");
    if (!taking()) return true;
    place(std::move(value));
    deliver_if_complete();
    return true;
  }

  bool open(Json::value_t kind) {
    if (depth_ == 0 && kind != Json::value_t::object)
      refuse_file(file_, "its JSON is not an object");
    if (depth_ == most_depth) refuse_file(file_, "its JSON is nested more than 16 levels deep");
    if (taking()) open_.push_back(&place(kind));
    ++depth_;
    return true;
  }

  bool close() {
    --depth_;
    if (!taking()) return true;
    open_.pop_back();
    deliver_if_complete();
    return true;
  }

  const Path& file_;
  Choose choose_;
  const Visit& visit_;
  int depth_ = 0;
  Take take_ = Take::nothing;
  std::string member_;
  std::string name_;
  std::string key_;
  JsonTree taken_;
  std::vector<Json*> open_;  // the lists and objects of `taken_` that have not ended
  Index values_ = 0;
  Index bytes_read_ = 0;
  Index token_end_ = 0;
  Index taken_start_ = 0;
};

}  // namespace rankops::detail
