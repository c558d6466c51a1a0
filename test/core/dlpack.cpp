#include "rankops/dlpack.hpp"

#include "support/checks.hpp"

namespace rankops::test::dlpack_tests {
namespace {

struct Tensors {
  alignas(8) float values[8] = {};
  std::int64_t shape[2] = {2, 3};
  DLTensor tensor{.data = values,
                  .device = {kDLCPU, 0},
                  .ndim = 2,
                  .dtype = {kDLFloat, 32, 1},
                  .shape = shape,
                  .strides = nullptr,
                  .byte_offset = 0};
};

TEST_CASE_METHOD(Tensors, "a DLTensor is viewed with its offset and strides", "[core]") {
  CHECK(view_of<float>(tensor).shape() == Shape{2, 3});
  CHECK(view_of<float>(tensor).stride(0) == 3);

  std::int64_t strides[2] = {-1, 2};
  tensor.strides = strides;
  tensor.byte_offset = 8;
  const View<const float> view = view_of<const float>(tensor);
  CHECK((view.data() == values + 2 && view.stride(0) == -1 && view.stride(1) == 2));

  tensor.ndim = 0;
  tensor.shape = tensor.strides = nullptr;
  CHECK(view_of<float>(tensor).size() == 1);
}

TEST_CASE_METHOD(Tensors, "view_of checks the element type", "[core]") {
  expect_error<ShapeError>([&] { view_of<double>(tensor); }, {"be float64 (got float32)"});
  expect_error<ShapeError>([&] { view_of<int>(tensor); }, {"be int32 (got float32)"});
  tensor.dtype.lanes = 4;
  expect_error<ShapeError>([&] { view_of<float>(tensor); }, {"got float32x4"});
  tensor.dtype = {kDLBfloat, 16, 1};
  CHECK(view_of<BFloat16>(tensor).size() == 6);
  expect_error<ShapeError>([&] { view_of<Float16>(tensor); }, {"be float16 (got bfloat16)"});
  tensor.dtype = {kDLUInt, 64, 1};
  CHECK(IndexView<>(view_of<const std::uint64_t>(tensor)).size() == 6);
  expect_error<ShapeError>([&] { view_of<Index>(tensor); }, {"be int64 (got uint64)"});
  tensor.dtype = {200, 8, 1};
  expect_error<ShapeError>([&] { view_of<bool>(tensor); }, {"be bool8 (got code 200, bits 8)"});
}

TEST_CASE_METHOD(Tensors, "view_of checks the device", "[core]") {
  expect_error<ShapeError>([&] { view_of<float, Device>(tensor); }, {"CUDA device", "type 1"});
  tensor.device.device_type = kDLCUDA;
  CHECK(view_of<float, Device>(tensor).data() == values);
  expect_error<ShapeError>([&] { view_of<float>(tensor); }, {"the CPU can read", "type 2"});
  tensor.device.device_type = kDLCUDAManaged;
  CHECK(view_of<float, Device>(tensor).data() == view_of<float>(tensor).data());
  tensor.device.device_type = kDLCUDAHost;
  CHECK(view_of<float>(tensor).data() == values);
}

TEST_CASE_METHOD(Tensors, "view_of refuses a malformed tensor", "[core]") {
  const auto refused = [&](const char* words) {
    expect_error<ShapeError>([&] { view_of<float>(tensor); }, {words});
  };
  shape[0] = -2;
  refused("an extent must be at least 0");
  tensor.byte_offset = 2;
  refused("must be aligned");
  tensor.shape = nullptr;
  refused("shape must not be null");
  tensor.ndim = 10;
  refused("ndim 10");
  tensor.ndim = -1;
  refused("ndim -1");
}

#if defined(DLPACK_MAJOR_VERSION)
TEST_CASE_METHOD(Tensors, "view_of heeds the version and the read-only flag", "[core]") {
  DLManagedTensorVersioned managed{.version = {DLPACK_MAJOR_VERSION, 99},
                                   .manager_ctx = nullptr,
                                   .deleter = nullptr,
                                   .flags = 0,
                                   .dl_tensor = tensor};
  CHECK(view_of<float>(managed).data() == values);
  managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  CHECK(view_of<const float>(managed).shape() == Shape{2, 3});
  expect_error<ShapeError>([&] { view_of<float>(managed); }, {"read-only"});
  managed.version.major = 7;
  expect_error<ShapeError>([&] { view_of<const float>(managed); }, {"major version", "tensor 7"});
}
#endif

}  // namespace
}  // namespace rankops::test::dlpack_tests
