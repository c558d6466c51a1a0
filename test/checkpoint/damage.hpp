// Checkpoints that were damaged after they were saved.
#pragma once

#include "checkpoint/trials.hpp"

namespace rankops::test {

TEST_CASE("a file that is cut short, too long or gone is named", "[damage]") {
  const Folder folder;
  save_sample(folder.path, 3, 1);
  Random random(1);
  for (const fs::path& file : files_in(folder.path)) {
    const std::string whole = contents_of(file);
    const std::string name = file.filename();
    const Index last = std::ssize(whole) - (name == "manifest.json" ? 2 : 1);  // past its newline
    for (const Index size : {Index{0}, Index{7}, random.between(8, last), last}) {
      write_file(file, whole.substr(0, static_cast<std::size_t>(size)));
      CHECK_NOTHROW(expect_refused(folder.path, 2, {name}));
    }
    write_file(file, whole + 'x');
    CHECK_NOTHROW(expect_refused(folder.path, 5, {name}));
    fs::remove(file);
    CHECK_NOTHROW(expect_refused(folder.path, 2,
                                 {name, name == "manifest.json" ? "was moved" : "No such file"}));
    write_file(file, whole);
  }
  CHECK(expect_loads(folder.path, 2, {1}) == 1);
}

TEST_CASE("a flipped bit in a part is found, in any byte", "[damage]") {
  const Folder folder;
  save_sample(folder.path, 2, 1);
  Random random(2);
  const std::vector<fs::path> files = files_in(folder.path);
  for (const fs::path& file : {files[1], files[2]}) {
    const std::string whole = contents_of(file);
    for (std::size_t at = 0; at < whole.size(); at += at + 40 < whole.size() ? 7 : 1) {
      std::string flipped = whole;
      flipped[at] ^= static_cast<char>(1 << random.between(0, 7));
      write_file(file, flipped);
      REQUIRE_NOTHROW(expect_refused(folder.path, at % 8 == 0 ? 3 : 1, {file.filename().native()}));
    }
    write_file(file, whole);
  }
}

TEST_CASE("a flipped bit in the manifest is refused, or changes nothing that matters", "[damage]") {
  const Folder folder;
  save_sample(folder.path, 2, 1);
  const std::string whole = contents_of(folder / "manifest.json");
  Cpu cpu;
  Sample sample;
  sample.small().fill(stale);
  Random random(3);
  for (std::size_t at = 0; at < whole.size(); ++at) {
    if (whole[at] == ' ' && at % 8 != 0) continue;
    std::string flipped = whole;
    // The low bits turn one digit into another.
    flipped[at] ^= static_cast<char>(1 << random.between(0, std::isdigit(whole[at]) != 0 ? 1 : 7));
    write_file(folder / "manifest.json", flipped);
    CAPTURE(flipped);
    try {
      sample.checkpoint.load(cpu, folder.path);
      REQUIRE(sample.holds(1));
      sample.fill(stale);
    } catch (const FileError& error) {
      REQUIRE(std::string_view(error.what()).find(folder.path.native()) != std::string::npos);
      REQUIRE(sample.holds(stale));
    }
  }
}

TEST_CASE("a part of another save, or of another rank, is found", "[damage]") {
  const Folder folder;
  const Folder other;
  const Build dense = [](Sample& sample) { sample.tensor<float>("t", {6}, 0); };  // equal sizes
  for (const Build& build : {Build(small), dense}) {
    save_sample(other.path, 3, 2, build);
    for (std::size_t part = 1; part <= 3; ++part) {
      save_sample(folder.path, 3, 1, build);
      const std::vector<fs::path> files = files_in(folder.path);
      for (const fs::path& stranger : {files_in(other.path)[part], files[part % 3 + 1]}) {
        write_file(files[part], contents_of(stranger));
        CHECK_NOTHROW(expect_refused(folder.path, 2, {files[part].filename().native()}, build));
      }
    }
  }
}

TEST_CASE("a manifest that has lost a part does not lose its keys in silence", "[damage]") {
  const Folder folder;
  const auto table = [](Sample& sample) { sample.table<Sgd, float>("t", 1, {0}); };
  save_sample(folder.path, 3, 1, table);
  std::string manifest = contents_of(folder / "manifest.json");
  const std::size_t end = manifest.find(']');
  const std::size_t begin = manifest.rfind("},", end) + 1;
  write_file(folder / "manifest.json", manifest.erase(begin, end - begin));
  CHECK_NOTHROW(expect_refused(folder.path, 1, {"0 of 3", "0 of 2"}, table));
}

}  // namespace rankops::test
