// The instructions that the lanes of a warp execute together.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <bit>
#include <cmath>

namespace emulation {
namespace {

struct Shuffle {
  unsigned source;
  std::uint64_t given;
  std::uint64_t received;
};

void exchange_values(const Lanes& lanes) {
  for (void* const lane : lanes) {
    auto* const own = static_cast<Shuffle*>(lane);
    if (own == nullptr) continue;
    if (own->source >= warp_size || lanes[own->source] == nullptr) {
      die("a shuffle's mask leaves out a lane it uses");
    }
    own->received = static_cast<const Shuffle*>(lanes[own->source])->given;
  }
}

struct Fragments {
  float* c;
  const std::uint32_t* a;
  const std::uint32_t* b;
};

/// Element `at` of a fragment, counted as NVIDIA's PTX manual does: a0, a1, and so on.
template <MmaType Type>
float element(const std::uint32_t* registers, unsigned at) {
  if constexpr (Type == MmaType::tf32) return std::bit_cast<float>(registers[at] & 0xFFFFE000U);
  const auto bits = static_cast<std::uint16_t>(registers[at / 2] >> (at % 2 * 16));
  return Type == MmaType::fp16 ? __half2float(std::bit_cast<__half>(bits))
                               : __bfloat162float(std::bit_cast<__nv_bfloat16>(bits));
}

float truncated(double sum) {
  const auto nearest = static_cast<float>(sum);
  const bool grew = std::isfinite(nearest) && std::abs(nearest) > std::abs(sum);
  return grew ? std::nextafter(nearest, 0.F) : nearest;
}

/// m16n8k8 for TF32 and m16n8k16 for the others. Products are exact, and the sum is truncated.
template <MmaType Type>
void multiply_fragments(const Lanes& lanes) {
  constexpr bool is_tf32 = Type == MmaType::tf32;
  constexpr unsigned depth = is_tf32 ? 8 : 16;
  double a[16][depth];
  double b[depth][8];
  for (unsigned lane = 0; lane < warp_size; ++lane) {
    const auto& own = *static_cast<const Fragments*>(lanes[lane]);
    const unsigned group = lane / 4, member = lane % 4;
    for (unsigned i = 0; i < depth / 2; ++i) {
      const unsigned row = group + 8 * (is_tf32 ? i % 2 : i / 2 % 2);
      const unsigned k = is_tf32 ? member + 4 * (i / 2) : 2 * member + i % 2 + 8 * (i / 4);
      a[row][k] = element<Type>(own.a, i);
    }
    for (unsigned i = 0; i < depth / 4; ++i) {
      const unsigned k = is_tf32 ? member + 4 * i : 2 * member + i % 2 + 8 * (i / 2);
      b[k][group] = element<Type>(own.b, i);
    }
  }
  for (unsigned lane = 0; lane < warp_size; ++lane) {
    float* const c = static_cast<const Fragments*>(lanes[lane])->c;
    for (unsigned i = 0; i < 4; ++i) {
      const unsigned row = lane / 4 + 8 * (i / 2), column = lane % 4 * 2 + i % 2;
      double sum = c[i];
      for (unsigned k = 0; k < depth; ++k) sum += a[row][k] * b[k][column];
      c[i] = truncated(sum);
    }
  }
  ++state().mma_instructions;
}

}  // namespace

std::uint64_t shuffle(unsigned mask, std::uint64_t value, unsigned source_lane) {
  Shuffle own{source_lane, value, 0};
  meet(mask, &own, exchange_values);
  return own.received;
}

void mma(MmaType type, float* c, const std::uint32_t* a, const std::uint32_t* b) {
  if (state().ptx_version < 80) die("mma needs code for sm_80 or later");
  Fragments own{c, a, b};
  meet(~0U, &own,
       type == MmaType::tf32   ? multiply_fragments<MmaType::tf32>
       : type == MmaType::fp16 ? multiply_fragments<MmaType::fp16>
                               : multiply_fragments<MmaType::bf16>);
}

}  // namespace emulation
