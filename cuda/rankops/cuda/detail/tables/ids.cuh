// Ids as kernels read and check them, and the lookup of their rows.
#pragma once

#include "rankops/cuda/detail/tensors/move.cuh"
#include "rankops/ops/id_rules.hpp"

namespace rankops::detail::on_gpu::inline RANKOPS_ISA {

struct BadId {
  IndexValue id;
  Index position;
  Index vocab_size;

  [[noreturn]] void refuse(const char* op) const { refuse_id(op, id, position, vocab_size); }
};

class Ids {
 public:
  Ids(Call& call, const IndexView<Device>& ids, const IdRules& rules)
      : values_(ids), rules_(rules), faults_(call.fault_sink<BadId>()) {}

  __host__ __device__ Index size() const { return values_.size(); }
  const IdRules& rules() const { return rules_; }

  /// The shard's row for the id at `position`, or −1.
  __device__ Index row(Index position) const { return rules_.row_of(values_[position]); }

  /// As `row`, and reports a bad id.
  __device__ Index operator()(Index position) const {
    const IndexValue id = values_.exact(position);
    if (rules_.refuses(saturated(id))) faults_.report(position, {id, position, rules_.vocab_size});
    return rules_.row_of(saturated(id));
  }

 private:
  Indices values_;
  IdRules rules_;
  FaultSink<BadId> faults_;
};

/// Calls checker(position) for each position, for the faults that it reports.
template <class Checker>
__global__ void check_each(Checker checker, Index count) {
  for (const Index position : thread_items(count)) checker(position);
}

template <class Checker>
void check_all(Call& call, const Checker& checker) {
  call.launch(check_each<Checker>, threads_for(checker.size()), checker, checker.size());
}

/// Row i comes from row source(i), or is zeros if that is negative.
template <class Source>
struct Gather {
  static constexpr bool keeps_columns = true;
  Source source;

  __device__ Move operator()(Cell cell) const { return {{source(cell.row), cell.column}, cell}; }
};

template <class T, class Source>
void gather_rows(Call& call, const Rows<const T>& from, const Rows<T>& to, const Source& source) {
  move_rows(call, from, to, Gather<Source>{source}, {to.count, to.width});
}

template <class T>
void look_up(Call& call, const Rows<const T>& table, const Ids& ids, const Rows<T>& output) {
  if (output.width == 0) check_all(call, ids);
  gather_rows(call, table, output, ids);
}

/// A source of rows or keys that a kernel has listed. Past its end it gives −1.
struct Listed {
  const Index* values;
  Index count;

  __device__ Index operator()(Index position) const {
    return position < count ? values[position] : -1;
  }
};

}  // namespace rankops::detail::on_gpu::inline RANKOPS_ISA
