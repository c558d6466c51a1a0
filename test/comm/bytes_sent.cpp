// The formulas in docs/sharding.md.
#include <catch2/generators/catch_generators.hpp>
#include <set>
#include <utility>

#include "support/ranks.hpp"

namespace rankops::test::bytes_sent_tests {
namespace {

/// Counts the bytes that this rank's calls bring to other ranks.
template <bool HasAllToAll>
class CountingComm {
 public:
  explicit CountingComm(ThreadComm& inner) : inner_(inner) {}

  int rank() const { return inner_.rank(); }
  int size() const { return inner_.size(); }
  Index take_count() { return std::exchange(sent_, 0); }

  void all_gather(Cpu& cpu, const void* send, void* receive, std::span<const Index> bytes) {
    sent_ += (size() - 1) * bytes[static_cast<std::size_t>(rank())];
    inner_.all_gather(cpu, send, receive, bytes);
  }

  void all_to_all(Cpu& cpu, std::span<const Transfer> transfers)
    requires HasAllToAll
  {
    inner_.share(cpu, transfers.data(), [&](std::span<const void* const> all) {
      for (std::size_t peer = 0; peer < all.size(); ++peer) {
        const Transfer& theirs = static_cast<const Transfer*>(all[peer])[rank()];
        expect(theirs.send_bytes == transfers[peer].receive_bytes, "both ends agree");
        std::copy_n(static_cast<const char*>(theirs.send), theirs.send_bytes,
                    static_cast<char*>(transfers[peer].receive));
        sent_ += transfers[peer].send_bytes;
      }
    });
  }

 private:
  ThreadComm& inner_;
  Index sent_ = 0;
};

template <bool HasAllToAll>
void compare_with_formulas(ThreadComm& inner) {
  CountingComm<HasAllToAll> comm(inner);
  Cpu cpu({.check_ranks = false});
  constexpr Index rows = 3;
  constexpr Index width = 130;
  constexpr Index e = sizeof(float);
  const Index p = comm.size();
  const Shard own = dealt(width, comm.size(), comm.rank());
  const Tensor<float> whole({rows, width}, Values(rows * width, 1));
  const Tensor<float> part({rows, own.size});
  const auto sends = [&](Index bytes, const char* op) { expect(comm.take_count() == bytes, op); };

  c_split_forward(cpu, comm, {whole.view(), part.view()});
  c_concat_backward(cpu, comm, {whole.view(), part.view()});
  sends(0, "c_split sends nothing");
  c_concat_forward(cpu, comm, {part.view(), whole.view()});
  c_split_backward(cpu, comm, {part.view(), whole.view()});
  sends(2 * (p - 1) * rows * own.size * e, "c_concat sends its part");
  c_concat_backward(cpu, comm, {whole.view(), part.view(), Upstream::partial});
  sends((HasAllToAll ? width - own.size : (p - 1) * width) * rows * e,
        "partial sums follow their formula");
  all_reduce_sum(cpu, comm, {whole.view(), whole.view()});
  const Index n = rows * width;
  const Index share = dealt(n, comm.size(), comm.rank()).size;
  sends((HasAllToAll ? n + (p - 2) * share : (p - 1) * n) * e,
        "all_reduce_sum follows its formula");
  expect_values(whole, Values(n, static_cast<double>(p)));

  const Integers ids = Random(1).integers(300, 0, width - 1);
  std::set<Index> owned(ids.begin(), ids.end());
  std::erase_if(owned, [&](Index id) { return id < own.start || id >= own.start + own.size; });
  const Tensor<float> output({300, rows});
  sharded_embedding_forward(cpu, comm,
                            {part.view().transposed(), Indices(ids).view(), output.view(), width});
  sends((p - 1) * std::ssize(owned) * rows * e, "sharded_embedding sends each own row once");

  Cpu checking;
  all_reduce_sum(checking, comm, {{nullptr, {0}}, {nullptr, {0}}});
  sends((p - 1) * 392, "the header has its documented size");
}

TEST_CASE("ranks send the bytes that the manual says", "[comm][threads]") {
  const int nranks = GENERATE(1, 2, 3, 4, 7, 64);
  CHECK_NOTHROW(run_ranks(nranks, compare_with_formulas<false>));
  CHECK_NOTHROW(run_ranks(nranks, compare_with_formulas<true>));
}

}  // namespace
}  // namespace rankops::test::bytes_sent_tests
