// A log of search result pages: read from .npy files, or made up.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace clicks {

inline constexpr int max_position = 10;

/// The table has a row for every id up to the largest, so a stray huge one would exhaust memory.
inline constexpr std::int32_t id_limit = 1 << 24;

/// One row for each item shown. The rows of a page are consecutive.
struct ClickLog {
  std::vector<std::int32_t> page;         // [N]
  std::vector<std::int32_t> position;     // [N], from 1
  std::vector<std::int32_t> ids;          // [N, 2]: the query's and the document's
  std::vector<float> click;               // [N]
  std::vector<float> history;             // [M, 2], only for the rows that have one
  std::vector<std::int32_t> history_lod;  // [N + 1], element offsets into `history`
};

/// Throws a `std::runtime_error` that names the file, the row and the cause of the first fault.
ClickLog load_log(const std::filesystem::path& folder);

/// Pages of ten, on which clicks fall off with the position and rise with a document's appeal.
ClickLog synthetic_log(int pages, unsigned seed);

/// The rows [begin, end) of a log, and the rows of its history that belong to them.
struct Batch {
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::int64_t history_begin = 0;
  std::int64_t history_end = 0;

  std::int64_t rows() const { return end - begin; }
};

std::vector<Batch> batches_of(const ClickLog& log, int pages_each);

/// One rank's whole pages of a batch, which may be none.
Batch share_of(const ClickLog& log, const Batch& batch, int nranks, int rank);

}  // namespace clicks
