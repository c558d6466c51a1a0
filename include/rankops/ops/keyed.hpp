// Tables whose rows are named by 64-bit keys: options, arguments and rules.
#pragma once

#include <optional>

#include "rankops/core/hash.hpp"
#include "rankops/ops/bag_rules.hpp"
#include "rankops/ops/step_settings.hpp"

namespace rankops {

/// What a call does that would take a rank past `max_rows`.
enum class WhenFull : std::uint8_t {
  error,
  evict  ///< drops the rows that have been idle longest; a hash of the key breaks ties
};

/// All but `max_rows` are the same on all ranks.
struct KeyedTableOptions {
  Index width = 0;                           ///< D; required
  std::uint64_t seed = 0;                    ///< of new rows, and of stochastic rounding
  double init_scale = 0.01;                  ///< a new row is uniform in ±init_scale
  Index max_rows = dynamic;                  ///< of this rank; `dynamic` allows the most, 2³²
  Rounding rounding = Rounding::stochastic;  ///< of 16-bit weights, in a push
  Index admit_after = 1;  ///< a key gets its row in the creating pull that names it this often
  WhenFull when_full = WhenFull::error;
};

/// What has become of one rank's rows since its table was made or loaded.
struct KeyedCounters {
  Index admitted = 0;  ///< made by a pull or an assignment
  Index evicted = 0;   ///< dropped by `WhenFull::evict` or by `evict`
  Index erased = 0;    ///< dropped by `erase_rows`

  bool operator==(const KeyedCounters&) const = default;
};

struct PullRowsArgs {
  IndexView<Host> keys{};  ///< any shape, and another on each rank; signed keys are sign-extended
  bool create = true;      ///< makes rows for unknown keys, which otherwise read as zeros
  std::optional<std::uint64_t> padding_key{};  ///< has no row, and gets the id −1
};

/// Bag b is the sum of the rows of keys[offsets[b] .. offsets[b + 1]), each times its weight. U is
/// the table's element type, or its `SumType`.
template <class U = float>
struct PullBagsArgs {
  IndexView<Host> keys{};     ///< [n], or any shape without offsets; another on each rank
  IndexView<Host> offsets{};  ///< [B + 1], from 0 to n; optional: without it each key is a bag
  View<const U> weights{};    ///< of the shape of `keys`, optional
  View<U> output{};           ///< [bags..., D]
  Pooling pooling = Pooling::sum;
  std::optional<std::uint64_t> padding_key{};  ///< adds nothing, and does not count in a mean
  bool create = true;      ///< makes rows for unknown keys, which otherwise read as zeros
  bool keep_rows = false;  ///< also fills `Pulled::rows()`, which the weights' gradient needs
};

/// The bags of the pull, and their gradient.
template <class U = float>
struct PushBagsArgs {
  IndexView<Host> offsets{};    ///< [B + 1], from 0 to n; optional: without it each key is a bag
  View<const U> weights{};      ///< of the shape of the pull's keys, optional
  View<const U> grad_output{};  ///< [bags..., D]
  Pooling pooling = Pooling::sum;
};

template <class T = float>
struct AssignRowsArgs {
  IndexView<Host> keys{};  ///< any shape, and another on each rank
  View<const T> rows{};    ///< [keys..., D]
};

struct EraseRowsArgs {
  IndexView<Host> keys{};  ///< any shape, and another on each rank
};

namespace detail {

/// The index of keys numbers rows in 32 bits.
inline constexpr Index most_keyed_rows = Index{1} << 32U;

/// The rank that holds a key's row.
constexpr int owner_of(std::uint64_t key, int nranks) {
  return static_cast<int>(hash_below(mixed_bits(key), nranks));
}

/// The weights of a new row. They depend on the seed, the key and the column alone.
class FirstWeights {
 public:
  constexpr FirstWeights(const KeyedTableOptions& options, std::uint64_t key)
      : start_(mixed_bits(key ^ mixed_bits(options.seed + stride))), scale_(options.init_scale) {}

  /// One of 2²⁴ evenly spaced values, so that rounding to float leaves it inside the scale.
  constexpr double operator()(Index column) const {
    const auto step =
        static_cast<std::int32_t>(mixed_bits(start_ + stride * to_size(column)) >> 40U);
    return ((step + 0.5) * 0x1p-23 - 1) * scale_ + 0.0;  // never −0
  }

 private:
  static constexpr std::uint64_t stride = 0x9E3779B97F4A7C15U;

  std::uint64_t start_;
  double scale_;
};

template <class Real>
const KeyedTableOptions& checked(const KeyedTableOptions& options) {
  constexpr const char* op = "KeyedTable";
  require(options.width >= 1 && options.width <= Index{1} << 31U, op,
          "width is required, and must lie in [1, 2^31]", "width", options.width);
  const auto scale = SettingCheck<Real>{}.amount("init_scale", options.init_scale);
  if (scale.name != nullptr) {
    fail<ShapeError>(op, "init_scale ", scale.rule, " (got init_scale ", scale.value, ')');
  }
  require(options.max_rows >= dynamic, op, "max_rows must be at least 0, or dynamic", "max_rows",
          options.max_rows);
  require(options.admit_after >= 1, op, "admit_after must be at least 1", "admit_after",
          options.admit_after);
  require(options.when_full == WhenFull::error || options.max_rows >= 1, op,
          "WhenFull::evict needs a max_rows of at least 1", "max_rows", options.max_rows);
  return options;
}

inline void check(const char* op, const PullRowsArgs& args) {
  check_operands(op, {{Role::input, "keys", args.keys}});
  if (!args.padding_key) return;
  require_possible_padding(op, "padding_key", static_cast<Index>(*args.padding_key), args.keys);
}

inline void check(const EraseRowsArgs& args) {
  check_operands("erase_rows", {{Role::input, "keys", args.keys}});
}

template <class T>
void check(const AssignRowsArgs<T>& args, Index width) {
  constexpr const char* op = "assign_rows";
  check_operands(op, {{Role::input, "keys", args.keys}, {Role::input, "rows", args.rows}});
  Shape rows = args.keys.shape();
  rows.push_back(width);
  check_shape(op, "rows", args.rows, rows);
}

}  // namespace detail
}  // namespace rankops
