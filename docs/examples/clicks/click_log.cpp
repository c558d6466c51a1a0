#include "click_log.hpp"

#include <cmath>
#include <fstream>
#include <random>
#include <rankops/core/shape.hpp>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>

#if __has_include(<xtensor/io/xnpy.hpp>)
#include <xtensor/io/xnpy.hpp>
#else
#include <xtensor/xnpy.hpp>
#endif

namespace clicks {
namespace {

using rankops::dynamic;
using rankops::Shape;

template <class... Pieces>
[[noreturn]] void refuse(const std::filesystem::path& file, const Pieces&... pieces) {
  std::ostringstream text;
  ((text << file.string() << ": ") << ... << pieces);
  throw std::runtime_error(text.str());
}

/// In row-major order, whichever order the file has.
template <class T>
std::vector<T> load_array(const std::filesystem::path& path, const Shape& shape) {
  std::ifstream file(path, std::ios::binary);
  if (!file) refuse(path, "cannot be opened");
  Shape found;
  std::vector<T> values;
  try {
    file.exceptions(std::ios::failbit);
    const auto array = xt::load_npy<T>(file);
    found = Shape(array.shape());
    values.assign(array.template begin<xt::layout_type::row_major>(),
                  array.template end<xt::layout_type::row_major>());
  } catch (const std::ios::failure&) {
    refuse(path, "is cut short, or is no .npy file");
  } catch (const std::exception& error) {
    refuse(path, error.what(), " (expected a .npy file of ",
           std::is_integral_v<T> ? "int32)" : "float32)");
  }
  if (found.ndim() != shape.ndim() || (shape[0] != dynamic && found[0] != shape[0]) ||
      (shape.ndim() == 2 && found[1] != shape[1])) {
    refuse(path, "has shape ", found, " instead of ", shape);
  }
  return values;
}

/// Loads an array for whose every element is_valid(value) must hold, as `rule` says in words.
template <class T, std::predicate<T> IsValid>
std::vector<T> load_valid(const std::filesystem::path& path, const Shape& shape,
                          const std::string& rule, IsValid is_valid) {
  const std::vector<T> values = load_array<T>(path, shape);
  for (std::size_t at = 0; at < values.size(); ++at) {
    if (is_valid(values[at])) continue;
    refuse(path, "row ", shape.ndim() == 2 ? at / 2 : at, " holds ", values[at], ", but ", rule);
  }
  return values;
}

}  // namespace

ClickLog load_log(const std::filesystem::path& folder) {
  ClickLog log;
  log.page = load_array<std::int32_t>(folder / "page.npy", {dynamic});
  const std::size_t rows = log.page.size();
  if (rows == 0) refuse(folder / "page.npy", "has no rows");
  log.position = load_valid<std::int32_t>(
      folder / "position.npy", {rows}, "positions count from 1 to " + std::to_string(max_position),
      [](std::int32_t position) { return position >= 1 && position <= max_position; });
  log.ids = load_valid<std::int32_t>(folder / "ids.npy", {rows, 2},
                                     "ids must lie in [0, " + std::to_string(id_limit) + ')',
                                     [](std::int32_t id) { return id >= 0 && id < id_limit; });
  log.click = load_valid<float>(folder / "click.npy", {rows}, "a click must lie in [0, 1]",
                                [](float click) { return click >= 0 && click <= 1; });
  log.history = load_valid<float>(folder / "history.npy", {dynamic, 2}, "features must be finite",
                                  [](float feature) { return std::isfinite(feature); });
  log.history_lod = load_valid<std::int32_t>(
      folder / "history_lod.npy", {rows + 1},
      "offsets must start at 0, and rise by 0 or 2 from row to row",
      [previous = std::int64_t{-1}](std::int32_t offset) mutable {
        const bool is_valid =
            previous < 0 ? offset == 0 : offset == previous || offset == previous + 2;
        previous = offset;
        return is_valid;
      });
  if (log.history_lod.back() != std::ssize(log.history)) {
    refuse(folder / "history.npy", "has ", log.history.size() / 2, " rows, but row ", rows,
           " of history_lod.npy asks for ", log.history_lod.back() / 2);
  }
  return log;
}

ClickLog synthetic_log(int pages, unsigned seed) {
  constexpr int queries = 40;
  constexpr int documents = 400;
  std::mt19937 engine(seed);
  const auto below = [&](int limit) {
    return static_cast<int>(engine() % static_cast<unsigned>(limit));
  };
  ClickLog log;
  log.history_lod.push_back(0);
  for (int page = 0, query = 0; page < pages; ++page) {
    for (int position = 1; position <= max_position; ++position) {
      const int document = below(documents);
      const int appeal = document * 37 % 100;  // per cent
      if (position == 1) query = below(queries);
      log.page.push_back(page);
      log.position.push_back(position);
      log.ids.insert(log.ids.end(), {query, queries + document});
      log.click.push_back(below(100 * position) < appeal ? 1 : 0);
      if (below(3) == 0) {
        log.history.insert(log.history.end(), {0.3F, static_cast<float>(appeal) / 100});
      }
      log.history_lod.push_back(static_cast<int>(log.history.size()));
    }
  }
  return log;
}

std::vector<Batch> batches_of(const ClickLog& log, int pages_each) {
  std::vector<Batch> batches;
  std::int64_t pages = 0;
  for (std::size_t row = 0; row < log.page.size(); ++row) {
    const bool new_page = row == 0 || log.page[row] != log.page[row - 1];
    if (new_page && pages++ % pages_each == 0) {
      const Batch last = batches.empty() ? Batch() : batches.back();
      batches.push_back({last.end, last.end, last.history_end, last.history_end});
    }
    ++batches.back().end;
    batches.back().history_end = log.history_lod[row + 1] / 2;
  }
  return batches;
}

Batch share_of(const ClickLog& log, const Batch& batch, int nranks, int rank) {
  // An even cut, moved on to the start of a page.
  const auto cut = [&](std::int64_t row) {
    auto at = static_cast<std::size_t>(batch.begin + row);
    while (row > 0 && std::cmp_less(at, batch.end) && log.page[at] == log.page[at - 1]) ++at;
    return at;
  };
  const rankops::Shard even = rankops::shard_of(batch.rows(), nranks, rank);
  const std::size_t begin = cut(even.start);
  const std::size_t end = cut(even.start + even.size);
  return {static_cast<std::int64_t>(begin), static_cast<std::int64_t>(end),
          log.history_lod[begin] / 2, log.history_lod[end] / 2};
}

}  // namespace clicks
