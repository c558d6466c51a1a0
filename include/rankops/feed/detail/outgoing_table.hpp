// One rank's share of a keyed table, as the tensors of a feed's part.
#pragma once

#include "rankops/checkpoint/detail/part_writer.hpp"
#include "rankops/checkpoint/detail/reals.hpp"
#include "rankops/cpu/detail/runtime/run_kernel.hpp"
#include "rankops/feed/detail/feed_manifest.hpp"
#include "rankops/feed/detail/table_version.hpp"

namespace rankops::detail {

/// The part writers that it is added to borrow it.
class OutgoingTable {
 public:
  OutgoingTable(const std::string& name, const KeyedStore& table, const Changes& changes, int bits)
      : name_(name), table_(table), changes_(changes), format_{table.options().width, bits} {}

  OutgoingTable(const OutgoingTable&) = delete;
  OutgoingTable& operator=(const OutgoingTable&) = delete;

  void add_all_to(PartWriter& part) const {
    add_rows(part, table_.size(), [this](Index first, Index count, const KeyedPiece& piece) {
      table_.export_rows(first, count, piece);
    });
  }

  void add_changes_to(PartWriter& part, Cpu& cpu) {
    const Index changed = changes_.changed_rows();
    add_rows(part, changed, [this, changed](Index first, Index count, const KeyedPiece& piece) {
      if (changed_.empty()) {  // only now, since a whole version may be written instead
        changed_.reserve(to_size(changed));
        changes_.for_each_changed_row([this](Index record) { changed_.push_back(record); });
      }
      table_.export_rows(std::span(changed_).subspan(to_size(first), to_size(count)), piece);
    });
    list_dropped_keys(cpu);
    part.add_column(name_ + suffix::dropped_keys, element_type_of<std::uint64_t>,
                    {std::ssize(dropped_)}, [this](Index first, Index count, void* to) {
                      std::memcpy(to, &dropped_[to_size(first)], to_size(8 * count));
                    });
  }

 private:
  using Export = std::function<void(Index first, Index count, const KeyedPiece& piece)>;

  // Rows are converted this many elements at a time, which stay in the first cache.
  static constexpr Index block_elements = 4096;

  // Each once, and without those that have a row again.
  void list_dropped_keys(Cpu& cpu) {
    dropped_.assign(changes_.dropped_keys().begin(), changes_.dropped_keys().end());
    std::ranges::sort(dropped_);
    dropped_.erase(std::unique(dropped_.begin(), dropped_.end()), dropped_.end());
    std::vector<Index> records(dropped_.size());
    Workspace work(cpu);
    table_.find(work, dropped_.data(), std::ssize(dropped_), records.data());
    std::size_t kept = 0;
    for (std::size_t at = 0; at < records.size(); ++at) {
      if (records[at] == no_record) dropped_[kept++] = dropped_[at];
    }
    dropped_.resize(kept);
  }

  void add_rows(PartWriter& part, Index rows, const Export& export_rows) const {
    part.add_column(name_ + suffix::keys, element_type_of<std::uint64_t>, {rows},
                    [=](Index first, Index count, void* to) {
                      export_rows(first, count, {.keys = static_cast<std::uint64_t*>(to)});
                    });
    part.add_column(name_ + suffix::rows, format_.element(), format_.shape(rows),
                    [=, this](Index first, Index count, void* to) {
                      encode(export_rows, {first, first + count}, static_cast<std::uint8_t*>(to));
                    });
  }

  void encode(const Export& export_rows, Range rows, std::uint8_t* to) const {
    const Index width = format_.width;
    const Index most = lesser(greater(block_elements / width, 1), rows.size());
    const Pages weights(most * table_.format().weights);
    const Pages floats(most * width * bytes_of<float>);
    for (Index first = rows.begin; first < rows.end;
         first += most, to += most * format_.row_bytes()) {
      const Index count = lesser(most, rows.end - first);
      export_rows(first, count, {.weights = weights.data()});
      const float* const values = as_floats(weights.data(), count * width, floats.data<float>());
      const Index not_finite = first_not_finite(values, element_type_of<float>, 0, count * width);
      if (not_finite < count * width) {
        refuse(export_rows, first + not_finite / width, "holds ", values[not_finite],
               " as a float, but must be finite");
      }
      if (format_.bits == 32) {
        std::memcpy(to, values, to_size(count * format_.row_bytes()));
        continue;
      }
      UnfitRow unfit;
      run_kernel(QuantizeRows<float>{
          0, count, width, format_.bits, {values, width}, {to, format_.row_bytes()}, &unfit});
      if (unfit.row < 0) continue;
      refuse(export_rows, first + unfit.row, "runs from ", unfit.least, " to ", unfit.most,
             ", which is too far to be quantised to ", format_.bits, " bits");
    }
  }

  // As `quantize_rows` reads them. Returns `room`, unless they are floats already.
  const float* as_floats(const std::byte* weights, Index count, float* room) const {
    const ElementType type = table_.type().element;
    const auto widen = [&]<class S>(const S* from) {
      run_kernel(Convert<S, float>{1, count, {from, count}, {room, count}});
    };
    if (type.bits == 32) return reinterpret_cast<const float*>(weights);
    if (type.bits == 64) {
      convert_reals(weights, type, room, element_type_of<float>, count);
    } else if (type.kind == ElementKind::bfloat) {
      widen(reinterpret_cast<const Bf16Bits*>(weights));
    } else {
      widen(reinterpret_cast<const Fp16Bits*>(weights));
    }
    return room;
  }

  template <class... Pieces>
  [[noreturn]] void refuse(const Export& export_rows, Index row, const Pieces&... cause) const {
    std::uint64_t key = 0;
    export_rows(row, 1, {.keys = &key});
    fail<ValueError>(publish_op, "the row of the key ", key, " in ", in_quotes(name_), ' ',
                     cause...);
  }

  const std::string& name_;
  const KeyedStore& table_;
  const Changes& changes_;
  ServedFormat format_;
  std::vector<Index> changed_;
  std::vector<std::uint64_t> dropped_;
};

}  // namespace rankops::detail
