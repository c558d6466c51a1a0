// Test tensors in the back end's memory, in any layout, that notice a write beside their elements.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "support/random.hpp"

#if defined(RANKOPS_TEST_BACKEND)
#include RANKOPS_TEST_BACKEND
#else
#include "support/cpu_backend.hpp"
#endif

namespace rankops::test {

using Space = Backend::Space;
using Fp16 = Backend::Fp16;
using Bf16 = Backend::Bf16;

enum class Order : std::uint8_t {
  row_major,
  column_major,
  padded,  // adjacent within a row, with gaps after every axis, and off every alignment
  every_second,
  reversed,
  turned,    // row-major, but for the last two axes
  broadcast  // along the first axis; for inputs only
};

inline Order output_order(Random& random) {
  return random.coin() ? Order::row_major : static_cast<Order>(random.between(1, 5));
}

inline Order input_order(Random& random) {
  return random.between(0, 9) == 0 ? Order::broadcast : output_order(random);
}

inline Index size_of(const Shape& shape) {
  Index size = 1;
  for (const Index extent : shape) size *= extent;
  return size;
}

/// A tensor's bytes. All start as 0xFF, which is a NaN in every floating-point type.
class Storage {
 public:
  Storage(const Shape& shape, Order order, Index element_bytes)
      : shape_(shape), strides_(Integers::zeros(shape.ndim())), element_bytes_(element_bytes) {
    Index step = order == Order::every_second ? 2 : 1;
    for (int at = 0; at < shape.ndim(); ++at) {
      const int from_end = order == Order::turned && at < 2 && shape.ndim() > 1 ? 1 - at : at;
      const int axis = order == Order::column_major ? at : shape.ndim() - 1 - from_end;
      strides_[axis] = order == Order::reversed ? -step : step;
      step = step * shape[axis] + (order == Order::padded ? 3 : 0);
    }
    if (order == Order::broadcast && shape.ndim() > 0) strides_[0] = 0;
    if (size_of(shape) == 0) return;
    origin_ = order == Order::reversed ? step - 1 : order == Order::padded ? 1 : 0;
    length_ = step + (shape.ndim() == 0 ? 1 : 0);
    memory_.reset(static_cast<unsigned char*>(Backend::allocate(bytes_of(length_))),
                  Backend::release);
    offsets_ = {origin_};
    for (int axis = 0; axis < shape.ndim(); ++axis) {
      Integers deeper;
      for (const Index offset : offsets_) {
        for (Index at = 0; at < shape[axis]; ++at) deeper.push_back(offset + at * strides_[axis]);
      }
      offsets_ = deeper;
    }
    write(nullptr);
  }

  const Shape& shape() const { return shape_; }
  Index size() const { return offsets_.count(); }

  template <class T>
  View<T, Space> view_as() const {
    return {memory_ ? reinterpret_cast<T*>(memory_.get()) + origin_ : nullptr, shape_, strides_};
  }

  /// Sets all elements from a row-major list, or makes them blank if that is null.
  void write(const void* elements) const {
    if (!memory_) return;
    Bytes image(bytes_of(length_), 0xFF);
    for (Index at = 0; elements != nullptr && at < size(); ++at) {
      std::memcpy(&image[bytes_of(offsets_[at])], static_cast<const char*>(elements) + bytes_of(at),
                  bytes_of(1));
    }
    Backend::copy(memory_.get(), image.data(), image.size());
  }

  void write(Index at, const void* element) const {
    Backend::copy(memory_.get() + bytes_of(offsets_[at]), element, bytes_of(1));
  }

  /// Lists all elements in row-major order.
  void read(void* elements) const {
    const Bytes image = fetch();
    check_gaps(image);
    for (Index at = 0; at < size(); ++at) {
      std::memcpy(static_cast<char*>(elements) + bytes_of(at), &image[bytes_of(offsets_[at])],
                  bytes_of(1));
    }
  }

  /// Whether nothing at all has been written.
  bool untouched() const { return is_blank(fetch(), 0, length_); }

 private:
  using Bytes = std::vector<unsigned char>;

  std::size_t bytes_of(Index elements) const {
    return static_cast<std::size_t>(elements * element_bytes_);
  }

  Bytes fetch() const {
    Bytes image(bytes_of(length_));
    if (memory_) Backend::copy(image.data(), memory_.get(), image.size());
    return image;
  }

  void check_gaps(const Bytes& image) const {
    Integers used = offsets_;
    std::sort(used.begin(), used.end());
    used.push_back(length_);
    Index next = 0;
    for (const Index offset : used) {
      if (next < offset && !is_blank(image, next, offset)) {
        throw std::logic_error("memory between a tensor's elements was written");
      }
      next = offset + 1;
    }
  }

  bool is_blank(const Bytes& image, Index begin, Index end) const {
    return std::all_of(image.data() + bytes_of(begin), image.data() + bytes_of(end),
                       [](unsigned char byte) { return byte == 0xFF; });
  }

  Shape shape_;
  Integers strides_;
  Index element_bytes_;
  Index origin_ = 0;
  Index length_ = 0;
  Integers offsets_;
  std::shared_ptr<unsigned char> memory_;
};

template <class T>
T from_double(double value) {
  if constexpr (HalfElement<T>) {
    return static_cast<T>(static_cast<float>(value));
  } else {
    return static_cast<T>(value);
  }
}

template <class T>
double to_double(T value) {
  if constexpr (HalfElement<T>) {
    return static_cast<double>(static_cast<float>(value));
  } else {
    return static_cast<double>(value);
  }
}

template <class T>
class Tensor : public Storage {
 public:
  explicit Tensor(const Shape& shape, Order order = Order::row_major)
      : Storage(shape, order, sizeof(T)) {}

  Tensor(const Shape& shape, const Values& values, Order order = Order::row_major)
      : Tensor(shape, order) {
    if (values.count() != size()) {
      throw std::logic_error("a test tensor got too few or many values");
    }
    assign(values);
  }

  static Tensor input(Random& random, const Shape& shape) {
    const Values values = random.whole(size_of(shape));
    return {shape, values, input_order(random)};
  }

  static Tensor output(Random& random, const Shape& shape) {
    return Tensor(shape, output_order(random));
  }

  View<T, Space> view() const { return view_as<T>(); }

  void set(Index at, double value) const {
    const T element = from_double<T>(value);
    write(at, &element);
  }

  void assign(const Values& values) const {
    const auto elements = std::make_unique<T[]>(values.size());
    std::transform(values.begin(), values.end(), elements.get(), from_double<T>);
    write(elements.get());
  }

  Values values() const {
    Values result = Values::zeros(size());
    const auto elements = std::make_unique<T[]>(result.size());
    read(elements.get());
    std::transform(elements.get(), elements.get() + size(), result.begin(), to_double<T>);
    return result;
  }
};

/// Ids or offsets in one of the four integer types.
class Indices : public Storage {
 public:
  enum class Type : std::uint8_t { int32, int64, uint32, uint64 };

  Indices(const Shape& shape, const Integers& values, Type type = Type::int64,
          Order order = Order::row_major)
      : Storage(shape, order, is_narrow(type) ? 4 : 8), type_(type) {
    if (values.count() < size()) throw std::logic_error("test indices got too few values");
    const std::vector<std::int32_t> narrow(values.begin(), values.end());
    write(is_narrow(type) ? static_cast<const void*>(narrow.data()) : values.data());
  }

  explicit Indices(const Integers& values) : Indices({values.count()}, values) {}

  /// In any layout, and any type that holds the values, and −1 too if `has_sign`.
  static Indices any(Random& random, const Shape& shape, const Integers& values,
                     bool has_sign = false) {
    const bool negative =
        has_sign || std::any_of(values.begin(), values.end(), [](Index v) { return v < 0; });
    const auto type = static_cast<Type>(random.between(0, negative ? 1 : 3));
    return {shape, values, type, output_order(random)};
  }

  IndexView<Space> view() const {
    if (type_ == Type::int32) return view_as<const std::int32_t>();
    if (type_ == Type::uint32) return view_as<const std::uint32_t>();
    if (type_ == Type::uint64) return view_as<const std::uint64_t>();
    return view_as<const Index>();
  }

 private:
  static bool is_narrow(Type type) { return type == Type::int32 || type == Type::uint32; }

  Type type_;
};

}  // namespace rankops::test
