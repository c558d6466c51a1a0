// Ranks never fall out of step unnoticed. These run on threads, and on MPI.
#include <optional>
#include <xtensor/misc/xmanipulation.hpp>
#include <xtensor/views/xview.hpp>

#include "rankops/xtensor.hpp"
#include "support/minimal_comm.hpp"
#include "support/shortages.hpp"

namespace rankops::test::in_step_tests {
namespace {

using Array = xt::xarray<float>;
using ByColumns = xt::xarray<float, xt::layout_type::column_major>;  // which has to be staged
using Ids = xt::xarray<int>;

struct Collective {
  std::string name;
  Array expected;
  std::function<void(Cpu&, ByColumns& output)> run;
};

/// Every call that communicates, and every route that it can take.
template <Communicator C>
std::vector<Collective> every_collective(C& comm) {
  constexpr Index width = 400;
  const Shard own = dealt(width, comm.size(), comm.rank());
  const ByColumns whole = xt::arange<float>(3 * width).reshape({Index{3}, width});
  const ByColumns part = xt::view(whole, xt::all(), xt::range(own.start, own.start + own.size));
  const ByColumns gapped_table = xt::transpose(part);
  const Array table = gapped_table;
  const Ids ids = xt::arange<int>(width);
  const Array rows = xt::transpose(whole);
  const auto p = static_cast<float>(comm.size());
  // An assignment would allocate.
  const auto adopt = [](ByColumns& output, const Array& result) {
    std::copy(result.cbegin(), result.cend(), output.begin());
  };
  return {{"c_concat_forward", whole,
           [=, &comm](Cpu& cpu, ByColumns& y) { c_concat_forward(cpu, comm, {part, y}); }},
          {"c_concat_backward", p * part,
           [=, &comm](Cpu& cpu, ByColumns& y) {
             c_concat_backward(cpu, comm, {whole, y, Upstream::partial});
           }},
          {"c_split_backward", whole,
           [=, &comm](Cpu& cpu, ByColumns& y) { c_split_backward(cpu, comm, {part, y}); }},
          {"all_reduce_sum", p * whole,
           [=, &comm](Cpu& cpu, ByColumns& y) { all_reduce_sum(cpu, comm, {whole, y}); }},
          {"sharded_embedding_forward", rows,
           [=, &comm](Cpu& cpu, ByColumns& y) {
             sharded_embedding_forward(cpu, comm, {table, ids, y, width});
           }},
          {"sharded_embedding_forward with gaps in its rows", rows,
           [=, &comm](Cpu& cpu, ByColumns& y) {
             sharded_embedding_forward(cpu, comm, {gapped_table, ids, y, width});
           }},
          {"one-line c_concat", whole + 1.F,
           [=, &comm](Cpu&, ByColumns& y) { adopt(y, c_concat(comm, part + 1.F)); }},
          {"one-line all_reduce_sum", p * (whole + 1.F),
           [=, &comm](Cpu&, ByColumns& y) { adopt(y, all_reduce_sum(comm, whole + 1.F)); }},
          {"one-line sharded_embedding", rows + 1.F, [=, &comm](Cpu&, ByColumns& y) {
             adopt(y, sharded_embedding(comm, table + 1.F, ids + 0, width));
           }}};
}

TEST_CASE("when any allocation fails on one rank, all throw and the next call works", "[threads]") {
  on_ranks({2, 3}, [](Backend& /*backend*/, auto& comm) {
    for (const bool native_sums : {false, true}) {
      for (const Collective& collective : every_collective(comm)) {
        const Array blank = xt::full_like(collective.expected, -1.F);
        ByColumns output = blank;
        fail_each_allocation(
            comm, {.native_sums = native_sums}, [&](Cpu& cpu) { collective.run(cpu, output); },
            [&](Index threw) {
              expect(threw == 0 || threw == comm.size(),
                     collective.name + " throws on all or none");
              expect(output == (threw == 0 ? collective.expected : blank),
                     collective.name + " writes the result, or nothing");
              output = blank;
            });
      }
    }
  });
}

TEST_CASE("ranks that run out of memory while they report a fault stay in step", "[threads]") {
  on_ranks({2}, [](Backend& /*backend*/, auto& wide_comm) {
    MinimalComm comm(wide_comm);  // which cannot be closed
    const Array table = {{1, 2}};
    Array output = xt::zeros<float>({1, 2});
    for (const Ids& ids : {Ids{comm.rank()}, Ids{comm.rank() == 0 ? 0 : 9}}) {
      fail_each_allocation(
          comm, {},
          [&](Cpu& cpu) { sharded_embedding_forward(cpu, comm, {table, ids, output, 2}); },
          [](Index threw) { expect(threw == 2, "both throw"); });
    }
  });
}

TEST_CASE("ranks name the first of any number of values that differs", "[threads]") {
  on_ranks({3}, []<class C>(Backend& /*backend*/, C& comm) {
    Cpu cpu;
    const auto compare = [&](Index count, Index odd_one, double odd_rate) {
      detail::in_step(cpu, comm, "a call", [&](detail::Ranks<C>& ranks) {
        ranks.compare([&](detail::AgreedValues& values) {
          for (Index at = 0; at < count; ++at) {
            values.add("the rate", at == odd_one ? odd_rate : 0.0, " for table ", at);
          }
        });
        ranks.agree();
      });
    };
    const auto refused = [&](Index count, Index odd_one, const char* words) {
      expect_error<CommError>([&] { compare(count, odd_one, 0.1 + 0.2); },
                              {"a call: ranks must agree on the rate, but rank 0 has ", words});
    };
    const int rank = comm.rank();
    refused(1000, rank == 0 ? -1 : 900 - 100 * rank,
            "0 for table 700 and rank 2 has 0.30000000000000004 for table 700");
    refused(1, rank - 1, "0 for table 0 and rank 1 has 0.3");
    refused(rank == 1 ? 6 : 5, -1, "no more and rank 1 has 0 for table 5");
    refused(rank == 2 ? 0 : 5, -1, "0 for table 0 and rank 2 has no more");
    const long before = allocated_bytes();
    compare(1000, rank, -0.0);
    const long after = allocated_bytes();
    expect(after == before, "values that agree need no memory");
  });
}

TEST_CASE("without check_ranks, a failed allocation closes the communicator", "[threads]") {
  constexpr long more_than_any_call_makes = 16;
  constexpr std::size_t with_a_context = 6;
  for (std::size_t which = 0; which < with_a_context; ++which) {
    for (long first = 0; first <= more_than_any_call_makes; ++first) {
      CAPTURE(which, first);
      on_ranks({2}, [&]<class C>(Backend& /*backend*/, C& comm) {
        if constexpr (ClosableCommunicator<C>) {
          const Collective collective = every_collective(comm)[which];
          ByColumns output = collective.expected + 1.F;
          Cpu cpu({.check_ranks = false});
          const Outcome outcome = short_of_memory(comm.rank() == 1 ? first : -1, true,
                                                  [&] { collective.run(cpu, output); });
          expect(first < more_than_any_call_makes || !outcome.struck, "all allocations are tried");
          expect(first > 0 || outcome.threw, "the first allocation is needed");
          if (outcome.threw) {
            expect(comm.closed(), "a rank that threw finds the communicator closed");
          } else {
            expect(output == collective.expected && sum_over_ranks(comm, 1) == 2, "all is well");
          }
        }
      });
    }
  }
}

TEST_CASE("an expression that fails on one rank is refused on all", "[threads]") {
  on_ranks({2}, [](Backend& /*backend*/, auto& comm) {
    const Array a = {{1, 2}};
    const Array b = comm.rank() == 1 ? Array{{1, 2, 3}} : a;  // which does not broadcast
    const std::function<void()> calls[] = {[&] { all_reduce_sum(comm, a + b); },
                                           [&] { c_concat(comm, a + b); },
                                           [&] { sharded_embedding(comm, a + b, Ids{0}, 2); }};
    for (Index step = 1; const auto& call : calls) {
      if (comm.rank() == 1) {
        expect_error<xt::broadcast_error>(call, {"Incompatible"});
      } else {
        expect_error<CommError>(call, {"rank 1 refused", "Incompatible"});
      }
      ++step;
      expect(sum_over_ranks(comm, step) == 2 * step, "the next step's sum is its own");
    }
  });
}

TEST_CASE("an executor that fails in mid-call closes the communicator", "[threads]") {
  on_ranks({2}, []<class C>(Backend& /*backend*/, C& comm) {
    if constexpr (ClosableCommunicator<C>) {
      const Executor failing = [](Index, const auto&) { throw std::domain_error("no pool"); };
      Cpu cpu({.threads = 2, .executor = comm.rank() == 1 ? failing : nullptr});
      const Array input = xt::ones<float>({512, 512});
      ByColumns output = input;
      const auto call = [&] {
        all_reduce_sum(cpu, comm, {input, output});
        expect(output == 2.F * input, "a rank that returns has the whole sum");
        sum_over_ranks(comm, 1);
      };
      if (comm.rank() == 1) {
        expect_error<std::domain_error>(call, {"no pool"});
      } else {
        expect_error<CommError>(call, {"rank"});
      }
      expect(comm.closed(), "the communicator is closed");
    }
  });
}

TEST_CASE("a rank that fails in its own code can close the communicator", "[threads]") {
  on_ranks({2, 3}, []<class C>(Backend& /*backend*/, C& comm) {
    if constexpr (ClosableCommunicator<C>) {
      expect(sum_over_ranks(comm, 1) == comm.size(), "it starts open");
      if (comm.rank() == 1) comm.close();
      expect_error<CommError>([&] { sum_over_ranks(comm, 1); }, {"closed"});
      expect(comm.closed(), "every rank's is closed");

      Cpu cpu;
      const Array whole = xt::zeros<float>({comm.size()});
      Array part = {1};
      expect_error<CommError>([&] { c_split_forward(cpu, comm, {whole, part}); }, {"closed"});
      expect_error<CommError>([&] { c_concat_backward(cpu, comm, {whole, part}); }, {"closed"});
      expect_error<CommError>([&] { c_split(comm, whole); }, {"closed"});
      for (const Collective& collective : every_collective(comm)) {
        ByColumns output = collective.expected;
        expect_error<CommError>([&] { collective.run(cpu, output); }, {"closed"});
      }
    }
  });
}

TEST_CASE("refused calls on a closed communicator leave memory flat", "[threads]") {
  on_ranks({2}, []<class C>(Backend& /*backend*/, C& comm) {
    if constexpr (ClosableCommunicator<C>) {
      comm.close();
      MinimalComm wrapped(comm);  // which does not know that it is closed
      const Ids ids = xt::zeros<int>({200'000});
      const Array table = xt::ones<float>({1, 2});
      ByColumns rows = xt::zeros<float>({200'000, 2});
      Cpu cpu;
      const auto round = [&] {
        c_embedding_forward(cpu, {table, ids, rows});
        all_reduce_sum<float>(cpu, comm, {});
      };
      const auto both = [&] {
        expect_error<CommError>(round, {"closed"});
        expect_error<CommError>([&] { all_reduce_sum(cpu, wrapped, {rows, rows}); }, {"closed"});
      };
      both();
      const long before = allocated_bytes();
      for (int repeat = 0; repeat < 40; ++repeat) both();
      expect(allocated_bytes() - before < cpu.scratch_bytes(), "no round takes its scratch anew");
    }
  });
}

}  // namespace
}  // namespace rankops::test::in_step_tests
