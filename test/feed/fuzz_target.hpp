// Refreshes from any bytes as a file of the committed feed.
#pragma once

#include "checkpoint/folder.hpp"
#include "feed/model.hpp"
#include "rankops/feed/detail/feed_manifest.hpp"

namespace rankops::test {

inline const fs::path stored_feed = RANKOPS_TEST_DIRECTORY "/feed/version-1";

inline detail::FeedManifest manifest_in(const fs::path& directory) {
  return detail::parse_feed_manifest("", contents_of(directory / "manifest.json"));
}

inline void write_manifest(const fs::path& directory, const detail::FeedManifest& manifest) {
  write_file(directory / "manifest.json", detail::feed_manifest_text("", manifest));
}

/// A manifest without the checksum that it starts with, and with it again.
inline std::string unsealed(const std::string& text) {
  return text.substr(detail::seal_of({}).size());
}
inline std::string sealed(const std::string& rest) { return detail::seal_of(rest) + rest; }

/// The low bits of an input's first byte say what the rest is: the manifest, a part of the whole
/// version, or one of the last changes. All checksums are made to confirm it.
class FeedFuzzTarget {
 public:
  FeedFuzzTarget() { fs::copy(stored_feed, folder_.path); }

  /// Inputs that are served.
  std::vector<std::string> seeds() const {
    return {'\4' + unsealed(contents_of(stored_feed / "manifest.json")),
            '\5' + without_length(contents_of(stored_feed / good_.whole.parts[0].file)),
            '\6' + without_length(contents_of(stored_feed / good_.last().parts[0].file))};
  }

  /// Returns whether it was served. Throws unless it was, or was refused by name with nothing
  /// changed.
  bool run(std::string_view input) {
    const int kind = input[0] & 3;
    Subscriber subscriber(folder_.path);
    if (kind % 2 == 0) refresh_from(first_alone(), subscriber);
    detail::FeedManifest manifest = good_;
    detail::Manifest::Part& part = (kind == 1 ? manifest.whole : manifest.changes.back()).parts[0];
    if (kind == 0) {
      write_file(folder_ / "manifest.json", sealed(std::string(input.substr(1))));
    } else {
      const std::string file = with_length_supplied(input.substr(1));
      part = {"rankops-save-other", std::ssize(file),
              detail::hexadecimal(XXH3_64bits(file.data(), file.size()))};
      write_file(folder_ / part.file, file);
      write_manifest(folder_.path, manifest);
    }
    try {
      subscriber.refresh(cpu_);
      look_up_keys(subscriber.snapshot());
      return true;
    } catch (const FileError& error) {
      const std::string message = error.what();
      const bool stays = kind % 2 == 1 || is_at(subscriber.snapshot(), 1);
      refresh_from(good_, subscriber);
      if (message.find(folder_.path) != std::string::npos && stays &&
          is_at(subscriber.snapshot(), 3))
        return false;
      throw std::logic_error("a refusal named no file, or changed what is served: " + message);
    }
  }

 private:
  static bool is_at(const Snapshot& snapshot, Index step) {
    return Evolution::step_of(snapshot) == step && Evolution().holds(snapshot);
  }

  detail::FeedManifest first_alone() const {
    detail::FeedManifest first = good_;
    first.changes.clear();
    return first;
  }

  void refresh_from(const detail::FeedManifest& manifest, Subscriber& subscriber) {
    write_manifest(folder_.path, manifest);
    subscriber.refresh(cpu_);
  }

  void look_up_keys(const Snapshot& snapshot) {
    for (const StoredEntry& entry : snapshot.entries()) {
      if (!entry.is_table || entry.shape[1] != Evolution::width) continue;
      const std::array<Index, 8> keys{0, 1, 2, 3, 11, 19, 27, 127};
      float output[8 * Evolution::width];
      keyed_bag_forward(cpu_, {.table = snapshot.table(entry.name),
                               .keys = keys,
                               .output = {+output, {8, Evolution::width}}});
    }
  }

  Folder folder_;
  Cpu cpu_;
  detail::FeedManifest good_ = manifest_in(stored_feed);
};

}  // namespace rankops::test
