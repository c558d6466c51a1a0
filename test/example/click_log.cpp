#include "clicks/click_log.hpp"

#include <fstream>

#include "support/checks.hpp"

namespace rankops::test::click_log_tests {
namespace {

/// A sound log of two rows, in a folder of its own.
class LogFiles {
 public:
  LogFiles() {
    std::filesystem::create_directory(folder);
    write<std::int32_t>("page", "2,", {5, 5});
    write<std::int32_t>("position", "2,", {1, 2});
    write<std::int32_t>("ids", "2, 2", {1, 3, 2, 4}, /*column_major=*/true);
    write<float>("click", "2,", {0, 1});
    write<float>("history", "1, 2", {0.5, 0.25});
    write<std::int32_t>("history_lod", "3,", {0, 0, 2});
  }
  LogFiles(const LogFiles&) = delete;
  LogFiles& operator=(const LogFiles&) = delete;
  ~LogFiles() { std::filesystem::remove_all(folder); }

  /// Version 1.0 of NumPy's format.
  template <class T>
  void write(const std::string& name, const std::string& shape, const std::vector<T>& values,
             bool column_major = false) const {
    std::ostringstream header;
    header << "{'descr': '<" << (std::integral<T> ? 'i' : 'f') << sizeof(T)
           << "', 'fortran_order': " << (column_major ? "True" : "False") << ", 'shape': (" << shape
           << "), }\n";
    std::ofstream file(folder / (name + ".npy"), std::ios::binary);
    file << "\x93NUMPY\x01" << '\0' << static_cast<char>(header.view().size()) << '\0'
         << header.view();
    file.write(reinterpret_cast<const char*>(values.data()), std::ssize(values) * Index{sizeof(T)});
  }

  void expect_refusal(std::string_view file, std::string_view cause) const {
    expect_error<std::runtime_error>([&] { clicks::load_log(folder); },
                                     {folder.string(), file, cause});
  }

  std::filesystem::path folder =
      std::filesystem::temp_directory_path() / ("clicks" + std::to_string(std::random_device()()));
};

template <class T>
void expect_refusal(const std::string& name, const std::string& shape, const std::vector<T>& values,
                    std::string_view cause) {
  const LogFiles files;
  files.write(name, shape, values);
  CHECK_NOTHROW(files.expect_refusal(name + ".npy", cause));
}

TEST_CASE("a click log is read in either order of its axes", "[example]") {
  const clicks::ClickLog log = clicks::load_log(LogFiles().folder);
  CHECK(log.ids == std::vector{1, 2, 3, 4});
  CHECK(log.history == std::vector{0.5F, 0.25F});
}

TEST_CASE("a click log's faulty file is named", "[example]") {
  expect_refusal<std::int64_t>("ids", "2, 2", {1, 2, 3, 4}, "int32");
  expect_refusal<std::int32_t>("ids", "3,", {1, 2, 3}, "shape [3]");
  expect_refusal<std::int32_t>("ids", "2, 2", {1, 2, 3}, "cut short");
  const LogFiles files;
  std::filesystem::remove(files.folder / "click.npy");
  CHECK_NOTHROW(files.expect_refusal("click.npy", "cannot be opened"));
}

TEST_CASE("a click log's faulty value is named, with its row", "[example]") {
  expect_refusal<float>("history", "1, 2", {0, std::nanf("")}, "row 0 holds nan, but features");
  expect_refusal<float>("click", "2,", {1, -1}, "row 1 holds -1, but a click");
  expect_refusal<std::int32_t>("position", "2,", {0, 1}, "row 0 holds 0, but positions count");
  expect_refusal<std::int32_t>("position", "2,", {1, 11}, "row 1 holds 11");
  expect_refusal<float>("history", "0, 2", {}, "has 0 rows, but row 2 of history_lod.npy asks");
  expect_refusal<std::int32_t>("ids", "2, 2", {1, 2, INT32_MAX, 4}, "row 1 holds 2147483647");
  expect_refusal<std::int32_t>("ids", "2, 2", {1, -1, 3, 4}, "row 0 holds -1");
  expect_refusal<std::int32_t>("history_lod", "3,", {0, 1, 2}, "row 1 holds 1, but offsets");
  expect_refusal<std::int32_t>("history_lod", "3,", {2, 2, 2}, "row 0 holds 2");
}

}  // namespace
}  // namespace rankops::test::click_log_tests
