// What `Publisher` and `Subscriber` call of the code that reads and writes feeds. It is compiled as
// checkpoint/detail/compiled_once.hpp describes.
#pragma once

#include "rankops/checkpoint/detail/compiled_once.hpp"
#include "rankops/cpu/context.hpp"

namespace rankops::detail {

class Publication;
class Subscription;
struct ModelVersion;

/// Owns an object whose type may be incomplete here.
template <class T>
using Opaque = std::unique_ptr<T, void (*)(T*)>;

inline constexpr const char* publish_op = "Publisher::publish";

constexpr bool is_feed_bits(Index bits) { return bits == 4 || bits == 8 || bits == 32; }

Opaque<Publication> new_publication(const Path& directory, int bits, bool replaces);

/// Collective. Rank 0 fills `directory`, which the caller keeps until all ranks have left the call.
void write_version(Publication& publication, Cpu& cpu, AnyRanks& ranks, const Entries& entries,
                   std::shared_ptr<SaveDirectory>& directory);

/// For when all ranks know that `write_version` succeeded. Returns the version's number.
Index finish_version(Publication& publication) noexcept;

Opaque<Subscription> new_subscription(const Path& directory);

/// Returns whether it found a new version.
bool refresh(Subscription& subscription, Cpu& cpu);

/// An `Error` before the first version.
std::shared_ptr<const ModelVersion> served_version(const Subscription& subscription);

}  // namespace rankops::detail
