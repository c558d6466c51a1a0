// Ids as kernels resolve them to rows, and the lookup of those rows.
#pragma once

#include "rankops/cuda/detail/tables/sum_groups.cuh"
#include "rankops/cuda/detail/tensors/move.cuh"
#include "rankops/ops/id_rules.hpp"

namespace rankops::detail::on_gpu {

/// Gives a row for each position, or −1.
template <class R>
concept RowSource = std::is_trivially_copyable_v<R> && requires(const R& source) {
  { source.fits(Plain<1>()) } -> std::same_as<bool>;
};

struct BadId {
  IndexValue id;
  Index position;
  Index vocab_size;

  [[noreturn]] void refuse(const char* op) const { refuse_id(op, id, position, vocab_size); }
};

/// The shard's row for each id. Bad ids are reported.
class Ids {
 public:
  Ids(Call& call, const IndexView<Device>& ids, const IdRules& rules)
      : values_(ids), rules_(rules), faults_(call.fault_sink<BadId>()) {}

  Index size() const { return values_.size(); }
  bool fits(Form auto form) const { return values_.fits(form); }

  template <Form F = AnyLayout>
  __device__ Index operator()(Index position, F form = {}) const {
    const IndexValue id = values_.exact(position, form);
    if (rules_.refuses(saturated(id))) faults_.report(position, {id, position, rules_.vocab_size});
    return rules_.row_of(saturated(id));
  }

 private:
  Indices values_;
  IdRules rules_;
  FaultSink<BadId> faults_;
};

/// Rows that a kernel has listed, and −1 past their end.
struct Listed {
  const Index* values;
  Index count;

  bool fits(Form auto /*form*/) const { return true; }

  template <Form F = AnyLayout>
  __device__ Index operator()(Index position, F /*form*/ = {}) const {
    return position < count ? values[position] : -1;
  }
};

/// Row i comes from row source(i), or is zeros if that is negative.
template <RowSource Source>
struct Gather {
  static constexpr bool keeps_columns = true;
  Source source;

  bool fits(Form auto form) const { return source.fits(form); }

  __device__ Move operator()(Cell cell, Form auto form) const {
    return {{source(cell.row, form), cell.column}, cell};
  }
};

template <class T, class U, RowSource Source>
void gather_rows(Call& call, const Rows<const T>& from, const Rows<U>& to, const Source& source) {
  move_rows(call, from, to, Gather<Source>{source}, {to.count, to.width});
}

template <class T, class U>
void look_up(Call& call, const Rows<const T>& table, const Ids& ids, const Rows<U>& output) {
  if (output.width == 0) check_all(call, ids);
  gather_rows(call, table, output, ids);
}

/// Sends the gradient that a plain lookup gives its table to a sink.
template <class Args, class Sink>
void sum_lookup_gradient(Call& call, const IdRules& rules, const Args& args, const Sink& sink) {
  using U = std::remove_const_t<Stored<typename decltype(args.grad_output)::element_type>>;
  const Ids ids(call, args.ids, rules);
  sum_groups(call, group_rows(call, ids, ids.size(), rules.rows),
             Terms<U>{rows_of(args.grad_output)}, sink);
}

}  // namespace rankops::detail::on_gpu
