// A temporary directory, and whole files in it.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace rankops::test {

namespace fs = std::filesystem;

class Folder {
 public:
  Folder() {
    std::string name = fs::temp_directory_path() / "rankops-test-XXXXXX";
    if (::mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make " + name);
    path = name;
  }

  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  ~Folder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  fs::path operator/(const fs::path& name) const { return path / name; }

  fs::path path;
};

inline std::string contents_of(const fs::path& file) {
  return (std::ostringstream() << std::ifstream(file, std::ios::binary).rdbuf()).str();
}

inline void write_file(const fs::path& file, std::string_view contents) {
  fs::remove(file);  // ext4 would flush a file that is replaced in place
  std::ofstream(file, std::ios::binary) << contents;
}

/// Sorted, so a checkpoint's manifest comes first, and then its parts in their order.
inline std::vector<fs::path> files_in(const fs::path& directory) {
  std::vector<fs::path> files(fs::directory_iterator(directory), fs::directory_iterator{});
  std::sort(files.begin(), files.end());
  return files;
}

/// With the first `from` replaced.
inline std::string replaced(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

/// A safetensors file.
inline std::string with_length(const std::string& header, const std::string& data = {}) {
  std::string file;
  for (int byte = 0; byte < 8; ++byte) file += static_cast<char>(header.size() >> 8 * byte);
  return file + header + data;
}

/// The form in which a fuzzer can change a header's length: a null byte ends the header.
inline std::string without_length(const std::string& file) {
  const std::size_t end = file.find("}}") + 2;
  return file.substr(8, end - 8) + '\0' + file.substr((end + 7) / 8 * 8);
}

inline std::string with_length_supplied(std::string_view input) {
  const std::size_t end = std::min(input.find('\0'), input.size());
  return with_length(std::string(input.substr(0, end)),
                     std::string(input.substr(std::min(end + 1, input.size()))));
}

}  // namespace rankops::test
