// What the public classes call of the code that reads and writes files. Header-only builds include
// that code. With rankops::dispatch they see only these declarations, and dispatch/files.cpp is
// compiled once.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "rankops/core/index.hpp"

#if !defined(RANKOPS_DISPATCH) || defined(RANKOPS_CHECKPOINT_HEADER_ONLY)
#define RANKOPS_DETAIL_INCLUDES_FILE_CODE
#endif

// Marks the definitions of what is declared here, and in the feeds' header of the same name.
#if !defined(RANKOPS_COMPILED_ONCE)
#define RANKOPS_COMPILED_ONCE inline
#endif

namespace rankops::detail {

class AnyRanks;
class SaveDirectory;
struct Entries;

using Path = std::filesystem::path;

inline constexpr const char* save_op = "Checkpoint::save";
inline constexpr const char* load_op = "Checkpoint::load";

/// Text from a user or a file, fit for a message: quoted, escaped, and not too long.
std::string in_quotes(std::string_view text);

bool is_utf8(std::string_view text);

/// Rank 0 fills `directory`, which the caller keeps until all ranks have left the call.
void save_entries(AnyRanks& ranks, const Entries& entries, const Path& path, bool strict,
                  bool replaces, std::shared_ptr<SaveDirectory>& directory);

/// What a load takes from the files.
enum class Restore : std::uint8_t { all, weights };

/// Returns the names of the entries that are not stored, which only a warm start allows.
std::vector<std::string> load_entries(AnyRanks& ranks, Entries entries, const Path& path,
                                      Restore restore);

/// A few of the names that a file holds, for the message about one that it lacks.
class NameSample {
 public:
  void note(std::string_view name) {
    if (count_++ < most) text_ += (text_.empty() ? "" : ", ") + in_quotes(name);
  }

  std::string text() const {
    if (count_ == 0) return "nothing";
    return count_ <= most ? text_ : text_ + " and " + std::to_string(count_ - most) + " more";
  }

 private:
  static constexpr Index most = 8;

  std::string text_;
  Index count_ = 0;
};

}  // namespace rankops::detail
