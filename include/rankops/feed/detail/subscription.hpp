// A refresh: decides whether the directory's last version is new, and which sets lead to it.
#pragma once

#include <mutex>
#include <set>

#include "rankops/feed/detail/served_model.hpp"

namespace rankops::detail {

inline constexpr const char* refresh_op = "Subscriber::refresh";

/// The versions that a server has had, and all that came before them.
class Past {
 public:
  /// A publisher that is not known here started later, perhaps on a restored directory, so its
  /// versions are new whatever their numbers and its clock say.
  bool holds(const FeedManifest& manifest) const {
    const Lineage& lineage = manifest.lineage;
    if (lineage.publishers.empty()) return manifest.last().version <= highest_version_;
    const bool may_know = publishers_.contains(lineage.publishers.back()) || lacks_the_earliest_;
    return may_know && lineage.published <= published_;
  }

  /// What it is once the last version of this manifest is served.
  Past with(const FeedManifest& manifest) const {
    const std::vector<std::string>& listed = manifest.lineage.publishers;
    Past next = *this;
    next.publishers_.insert(listed.begin(), listed.end());
    next.lacks_the_earliest_ = listed.size() == Lineage::most_publishers;
    next.highest_version_ = greater(highest_version_, manifest.last().version);
    if (!listed.empty()) next.published_ = manifest.lineage.published;
    return next;
  }

 private:
  std::set<std::string> publishers_;
  bool lacks_the_earliest_ = false;
  Index highest_version_ = 0;
  Index published_ = 0;
};

class Subscription {
 public:
  /// After a fork in mid-refresh it is half changed, and cannot even be destroyed.
  static void destroy(Subscription* own) {
    if (!own->callers_.was_occupied_at_a_fork()) delete own;
  }

  explicit Subscription(Path directory) : directory_(std::move(directory)) {}

  const Path& directory() const { return directory_; }
  std::shared_ptr<const ModelVersion> latest() const { return model_.latest(); }

  bool refresh(Cpu& cpu) {
    check_path("the directory", directory_);
    if (callers_.was_occupied_at_a_fork()) {
      fail<Error>(refresh_op,
                  "this process was forked while another thread was in a refresh, so "
                  "it keeps the version that it has; a new Subscriber can follow the feed");
    }
    const Occupancy::Stay stay(callers_);
    const std::lock_guard lock(refreshing_);
    const Workspace claim(cpu);
    const struct TidiesAtTheEnd {
      ServedModel& model;
      ~TidiesAtTheEnd() { model.tidy(); }
    } tidies{model_};
    model_.tidy();  // which makes room for the next version
    return follow_manifest(cpu);
  }

 private:
  static constexpr int most_attempts = 16;

  std::string read_text() const {
    if (is_missing(manifest_path_))
      refuse_file(manifest_path_, "it is missing, so the directory holds no version of a feed");
    return read_manifest_text(manifest_path_);
  }

  static bool lists_all(const FeedManifest& later, const FeedManifest& earlier) {
    const auto lists = [&later](const PartSet& set) {
      return later.changes_after(set.follows).has_value();
    };
    return later.whole.id == earlier.whole.id &&
           (earlier.changes.empty() || lists(earlier.changes.front()));
  }

  bool follow_manifest(Cpu& cpu) {
    std::string text = read_text();
    for (int attempt = 1; text != handled_text_; ++attempt) {
      const FeedManifest manifest = parse_feed_manifest(manifest_path_, text);
      try {
        const bool is_new = catch_up(cpu, manifest);
        handled_text_ = std::move(text);
        return is_new;
      } catch (const FileError&) {
        // A publisher may have removed a file since we read the manifest.
        text = read_text();
        if (attempt == most_attempts ||
            lists_all(parse_feed_manifest(manifest_path_, text), manifest))
          throw;
      }
    }
    return false;
  }

  bool catch_up(Cpu& cpu, const FeedManifest& manifest) {
    const std::shared_ptr<const ModelVersion> now = latest();
    if (now != nullptr && now->feed != manifest.feed) {
      refuse_file(manifest_path_, "it is from another feed, ", in_quotes(manifest.feed),
                  ", than the one being served, ", in_quotes(now->feed),
                  "; a new Subscriber can follow that one");
    }
    std::span<const PartSet> changes;
    if (now != nullptr) changes = manifest.changes_after(now->id).value_or(changes);
    if (changes.empty() && past_.holds(manifest)) return false;
    Past past = past_.with(manifest);
    if (changes.empty() || !model_.has_the_tables_of(manifest) ||
        !took_changes(cpu, manifest, changes)) {
      model_.advance(cpu, directory_, manifest);
    }
    past_ = std::move(past);
    return true;
  }

  // Returns false if they cannot be read, but the whole set may be a way around that.
  bool took_changes(Cpu& cpu, const FeedManifest& manifest, std::span<const PartSet> changes) try {
    model_.advance(cpu, directory_, manifest, changes);
    return true;
  } catch (const FileError&) {
    if (manifest.whole.version < changes.front().version) throw;
    model_.tidy();
    return false;
  }

  Path directory_;
  Path manifest_path_ = directory_ / manifest_name;
  Occupancy callers_;
  std::mutex refreshing_;
  std::optional<std::string> handled_text_;  // the manifest of the last refresh that did not fail
  Past past_;
  ServedModel model_;
};

RANKOPS_COMPILED_ONCE Opaque<Subscription> new_subscription(const Path& directory) {
  return {new Subscription(directory), Subscription::destroy};
}

RANKOPS_COMPILED_ONCE bool refresh(Subscription& subscription, Cpu& cpu) try {
  return subscription.refresh(cpu);
} catch (const FileError& error) {
  fail<FileError>(refresh_op, error.what());
}

RANKOPS_COMPILED_ONCE std::shared_ptr<const ModelVersion> served_version(
    const Subscription& subscription) {
  if (auto version = subscription.latest()) return version;
  fail<Error>("Subscriber::snapshot", "there is no version yet, since no refresh from ",
              subscription.directory().c_str(), " has succeeded");
}

}  // namespace rankops::detail
