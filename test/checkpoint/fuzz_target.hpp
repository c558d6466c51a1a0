// Loads any bytes as a file of a checkpoint, for libFuzzer and for the seeded test alike.
#pragma once

#include "checkpoint/folder.hpp"
#include "checkpoint/sample.hpp"
#include "rankops/checkpoint/detail/checksum.hpp"

namespace rankops::test {

/// The manifest with the size and checksum of `other` in place of those of `part`.
inline std::string confirming(const std::string& manifest, const std::string& part,
                              const std::string& other) {
  const auto checksum = [](const std::string& bytes) {
    return detail::hexadecimal(XXH3_64bits(bytes.data(), bytes.size()));
  };
  return replaced(replaced(manifest, std::to_string(part.size()), std::to_string(other.size())),
                  checksum(part), checksum(other));
}

/// An input's first byte says what the rest is: a single file, a manifest, or a part whose size and
/// checksum the manifest is made to confirm. A null byte ends a header, whose length is supplied.
class FuzzTarget {
 public:
  FuzzTarget() {
    sample_.tensor<float>("w", {2, 3}, 1).tensor<bool>("b", {2}).table<Sgd, float>("t", 1, {0}, 3);
    sample_.fill(1).checkpoint.save(cpu_, folder_.path);
    const fs::path saved = files_in(folder_.path)[1];
    part_ = contents_of(saved);
    manifest_ = replaced(contents_of(folder_ / "manifest.json"), saved.filename().native(), name);
    sample_.fill(2);
  }

  /// Inputs that load.
  std::vector<std::string> seeds() const {
    const std::string split = without_length(part_);
    return {'\0' + part_, '\1' + split, '\2' + manifest_, '\3' + split};
  }

  /// Returns whether it loaded. Throws unless it did, or was refused by name with nothing changed.
  bool run(std::string_view input) {
    if (input.empty()) return false;
    const int kind = input[0] & 3;
    const std::string file =
        kind % 2 == 1 ? with_length_supplied(input.substr(1)) : std::string(input.substr(1));
    write_file(folder_ / name, kind == 2 ? part_ : file);
    if (kind >= 2) {
      write_file(folder_ / "manifest.json", kind == 2 ? file : confirming(manifest_, part_, file));
    }
    try {
      sample_.checkpoint.load(cpu_, kind >= 2 ? folder_.path : folder_ / name);
      sample_.fill(2);
      return true;
    } catch (const FileError& error) {
      const std::string message = error.what();
      if (message.find(folder_.path) != std::string::npos && sample_.holds(2)) return false;
      throw std::logic_error("a refusal named no file, or changed an entry: " + message);
    }
  }

 private:
  static constexpr const char* name = "rankops-save-0.safetensors";

  Folder folder_;
  Cpu cpu_;
  Sample sample_;
  std::string part_;
  std::string manifest_;
};

}  // namespace rankops::test
