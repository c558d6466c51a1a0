// One whole version of a model, as a server has it.
#pragma once

#include <chrono>
#include <map>

#include "rankops/checkpoint/detail/dtypes.hpp"
#include "rankops/checkpoint/stored_entries.hpp"
#include "rankops/feed/served_table.hpp"

namespace rankops {
namespace detail {

struct ServedTensor {
  ElementType type;
  Shape shape;
  std::shared_ptr<const Pages> memory;
};

struct ModelVersion {
  std::string feed;
  std::string id;
  Index number = 0;
  Index published = 0;  // in nanoseconds since 1970
  Index bytes_read = 0;
  std::map<std::string, ServedTensor, std::less<>> tensors{};
  std::map<std::string, std::shared_ptr<const TableVersion>, std::less<>> tables{};
};

}  // namespace detail

/// All tensors and tables of one version. It never changes, any thread may use and copy it, and it
/// may outlive its `Subscriber`. While it lives, its own copies of the rows stay in memory.
class Snapshot {
 public:
  // There is no move, which would leave one without a version.
  Snapshot(const Snapshot&) = default;
  Snapshot& operator=(const Snapshot&) = default;

  /// A feed's versions count from 1. The numbers go back if its directory is restored from a
  /// backup.
  Index version() const { return version_->number; }

  /// When the publish was about to end, by the trainer's clock. It is the clock's epoch for a
  /// version that holds no time.
  std::chrono::system_clock::time_point published() const {
    using namespace std::chrono;
    return system_clock::time_point(
        duration_cast<system_clock::duration>(nanoseconds(version_->published)));
  }

  /// How much of the feed's files the refresh read that brought this version.
  Index bytes_read() const { return version_->bytes_read; }

  /// An `Error` if there is no keyed table of that name.
  ServedTable table(std::string_view name) const {
    const auto found = version_->tables.find(name);
    if (found == version_->tables.end()) refuse_name("Snapshot::table", "keyed table", name);
    return detail::FeedAccess::table_of({version_, found->second.get()});
  }

  /// The whole tensor, row-major, and valid while this snapshot or a copy lives. An `Error` if
  /// there is no tensor of that name, or if it has another type.
  template <detail::StoredElement T>
  View<const T> tensor(std::string_view name) const {
    using namespace detail;
    const auto found = version_->tensors.find(name);
    if (found == version_->tensors.end()) refuse_name("Snapshot::tensor", "tensor", name);
    const ServedTensor& stored = found->second;
    if (stored.type != element_type_of<T>) {
      fail<Error>("Snapshot::tensor", in_quotes(name), " has the type ", dtype_name(stored.type),
                  ", but was asked for as ", dtype_name(element_type_of<T>));
    }
    return {stored.memory->data<const T>(), stored.shape};
  }

  /// In the order of their names. A table's `dtype` is "F32", which its bags have.
  std::vector<StoredEntry> entries() const {
    std::vector<StoredEntry> all;
    for (const auto& [name, stored] : version_->tensors) {
      all.push_back({name, stored.shape, std::string(detail::dtype_name(stored.type))});
    }
    for (const auto& [name, rows] : version_->tables)
      all.push_back({name, {rows->size, rows->format.width}, "F32", true});
    std::ranges::sort(all, {}, &StoredEntry::name);
    return all;
  }

 private:
  friend class Subscriber;

  explicit Snapshot(std::shared_ptr<const detail::ModelVersion> version)
      : version_(std::move(version)) {}

  [[noreturn]] void refuse_name(const char* op, const char* kind, std::string_view name) const {
    using namespace detail;
    NameSample names;
    for (const auto& named : version_->tensors) names.note(named.first);
    NameSample tables;
    for (const auto& named : version_->tables) tables.note(named.first);
    fail<Error>(op, "version ", version(), " has no ", kind, ' ', in_quotes(name),
                "; its tensors are ", names.text(), ", and its keyed tables ", tables.text());
  }

  std::shared_ptr<const detail::ModelVersion> version_;
};

}  // namespace rankops
