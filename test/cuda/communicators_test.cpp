// Collectives over a user's own communicator, NCCL's sums, and the self-test.
#include <barrier>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <optional>

#include "on_device.hpp"
#include "rankops/cuda/self_test.cuh"

namespace rankops::test::communicators {

/// Only the three required members. Its ranks are threads, so one GPU serves any number of them.
struct PlainComm {
  struct Meeting {
    std::barrier<> all;
    std::vector<const void*> sends;
  };

  Meeting& meeting;
  int own_rank;
  std::optional<Index> spoiled_byte;  // a planted fault, counted from the end of `receive`

  int rank() const { return own_rank; }
  int size() const { return static_cast<int>(meeting.sends.size()); }

  void all_gather(Cuda& gpu, const void* send, void* receive, std::span<const Index> bytes) const {
    const auto meet = [&] {
      succeed(cudaStreamSynchronize(gpu.stream()));
      meeting.all.arrive_and_wait();
    };
    meeting.sends[detail::to_size(own_rank)] = send;
    meet();
    auto* next = static_cast<char*>(receive);
    for (std::size_t rank = 0; rank < bytes.size(); next += bytes[rank++]) {
      detail::on_gpu::Call(gpu, "PlainComm")
          .copy_bytes(next, meeting.sends[rank], bytes[rank], cudaMemcpyDeviceToDevice);
    }
    if (next != nullptr && spoiled_byte) {
      succeed(cudaMemsetAsync(next + *spoiled_byte, 0xFF, 1, gpu.stream()));
    }
    meet();
  }
};

template <class Body>
void on_plain_ranks(int nranks, const Body& body) {
  skip_without_gpu();
  PlainComm::Meeting meeting{std::barrier(nranks),
                             std::vector<const void*>(detail::to_size(nranks))};
  on_threads(nranks, [&](int rank) {
    PlainComm comm{meeting, rank, std::nullopt};
    Backend().run([&](Cuda& gpu) { body(gpu, comm); });
  });
}

TEMPLATE_TEST_CASE("three members are enough for every collective on CUDA", "", float, __half) {
  using T = TestType;
  constexpr Index rows = 3;
  const int nranks = GENERATE(2, 3);
  const Index width = GENERATE(2, 7, 24);
  const OnDevice<T> whole({rows, width}, trit);
  const OnDevice<Index> ids({rows}, [](Index at) { return at; });
  const OnDevice<T> results({nranks, 5, rows, width}, zero);
  on_plain_ranks(nranks, [&](Cuda& gpu, PlainComm& comm) {
    const auto result = [&](Index at) {
      return DeviceView<T>(results.data() + (comm.rank() * 5 + at) * whole.size(), whole.shape());
    };
    const auto own = [&](const DeviceView<T>& view, int axis) {
      const Shard shard = shard_of(view.shape()[axis], nranks, comm.rank());
      return view.sliced(axis, shard.start, shard.start + shard.size);
    };
    c_concat_forward<T>(gpu, comm, {own(whole, 1), result(0)});
    sharded_embedding_forward<T>(gpu, comm, {own(whole, 0), ids, result(1), rows});
    all_reduce_sum<T>(gpu, comm, {whole, result(2)});
    c_concat_backward<T>(gpu, comm, {whole, own(result(3), 1), Upstream::partial});
    c_split_backward<T>(gpu, comm, {own(result(3), 1), add_to(result(4))});
  });
  const auto got = results.values();
  for (Index at = 0; at < results.size(); ++at) {
    const Index which = at / whole.size() % 5;
    if (which == 3) continue;
    const auto times = static_cast<float>(which < 2 ? 1 : nranks);
    REQUIRE(got[detail::to_size(at)] == trit(at % whole.size()) * times);
  }
}

TEST_CASE("without native_sums, ranks are added in rank order") {
  std::vector values{1e8F, -1e8F, 1.F};
  const auto sum = [&](Backend& backend, NcclComm& comm) {
    float& value = values[detail::to_size(comm.rank())];
    const OnDevice<float> own({1}, std::vector{value});
    backend.run([&](Cuda& gpu) { all_reduce_sum(gpu, comm, {own, own}); });
    value = own.values()[0];
  };
  Backend::on_ranks(3, sum, {.native_sums = false});
  CHECK(values == std::vector{1.F, 1.F, 1.F});
}

TEST_CASE("a captured collective skips the check of ranks, and replays") {
  std::vector<float> sums(2);
  Backend::on_ranks(2, [&](Backend& backend, NcclComm& comm) {
    const OnDevice<float> own({1}, std::vector{static_cast<float>(comm.rank() + 1)});
    const auto sum = [&](Cuda& gpu) { all_reduce_sum(gpu, comm, {own, own}); };
    backend.run(sum);
    backend.run(Graph(backend.gpu(), sum));
    sums[detail::to_size(comm.rank())] = own.values()[0];
  });
  CHECK(sums == std::vector{6.F, 6.F});
}

TEST_CASE("NcclComm passes the self-test") {
  const auto test = [](Backend& backend, NcclComm& comm) {
    test_communicator(backend.gpu(), comm);
  };
  for (const int nranks : {1, 2, 3}) {
    if (Backend::has_ranks(nranks)) CHECK_NOTHROW(Backend::on_ranks(nranks, test));
  }
}

TEST_CASE("the CUDA self-test passes a sound communicator, and fails faulty ones") {
  using Catch::Matchers::ContainsSubstring;
  skip_without_gpu();
  const auto test = [](Cuda& gpu, PlainComm& comm) { test_communicator(gpu, comm); };
  const auto test_alone = [&](Index spoiled_byte) {
    PlainComm::Meeting meeting{std::barrier(1), {nullptr}};
    PlainComm comm{meeting, 0, spoiled_byte};
    test(Backend().gpu(), comm);
  };
  CHECK_NOTHROW(on_plain_ranks(2, test));
  CHECK_THROWS_WITH(test_alone(-1), ContainsSubstring("is 255 instead of"));
  CHECK_THROWS_WITH(test_alone(0), ContainsSubstring("wrote past a receive buffer's end"));
}

TEST_CASE("a failure of NCCL is a CommError") {
  skip_without_gpu();
  CHECK_THROWS_AS(NcclComm(nullptr), CommError);
}

}  // namespace rankops::test::communicators
