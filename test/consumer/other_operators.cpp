// Instantiates, under a consumer's warnings, what the example and isa/all_types.cpp leave out.
#include <rankops/comm/self_test.hpp>
#include <rankops/xtensor.hpp>

#if defined(WITH_MPI)
#include <rankops/comm/mpi.hpp>
using Comm = rankops::MpiComm;
#else
using Comm = rankops::ThreadComm;
#endif

xt::xarray<float> other_operators(rankops::Cpu& cpu, Comm& comm, const xt::xarray<float>& x,
                                  const xt::xarray<int>& ids) {
  using namespace rankops;
  test_communicator(cpu, comm);
  unzip_backward<int>(cpu, {});
  c_concat_backward<int>(cpu, comm, {});
  c_split_backward<BFloat16>(cpu, comm, {});
  embedding_bag_backward_sparse(cpu, {});
  update_rows(cpu, {}, Sgd{});
  update_rows(cpu, {}, RowwiseAdagrad{});
  const auto looked_up = sharded_embedding(comm, c_embedding(x, ids), ids, 1);
  return all_reduce_sum(comm, c_split(comm, unzip(embedding_bag(looked_up, ids, ids), ids)));
}
