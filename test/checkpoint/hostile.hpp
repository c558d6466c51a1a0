// Files that no save wrote.
#pragma once

#include <numeric>

#include "checkpoint/fuzz_target.hpp"
#include "checkpoint/trials.hpp"
#include "support/allocations.hpp"

namespace rankops::test {

inline void one_tensor(Sample& sample) { sample.tensor<std::uint8_t>("t", {2}); }

/// The bytes of generation 0 of `one_tensor`.
inline const std::string two_bytes("\0\7", 2);

inline std::string member(const std::string& name, const std::string& dtype,
                          const std::string& shape, const std::string& offsets) {
  return '"' + name + R"(": {"dtype": ")" + dtype + R"(", "shape": [)" + shape +
         R"(], "data_offsets": [)" + offsets + "]}";
}

inline const std::string good_member = member("t", "U8", "2", "0, 2");

TEST_CASE("bad safetensors files are refused", "[hostile]") {
  const Folder folder;
  const fs::path path = folder / "x.safetensors";
  const auto refuses = [&](const std::string& file, std::string_view words) {
    write_file(path, file);
    CHECK_NOTHROW(expect_refused(path, 1, {"x.safetensors", words}, one_tensor));
  };
  const auto beside = [](const std::string& other, const std::string& data = "abcd") {
    return with_length('{' + good_member + ", " + other + '}', data);
  };
  refuses("", "cut short");
  refuses(std::string(8, '\xFF'), "past the limit of 10^8");
  refuses(with_length("{}").substr(0, 9), "cut short");
  refuses(with_length(""), "not valid");
  refuses(with_length("[]"), "not an object");
  refuses(with_length("{} x"), "not valid");
  refuses(with_length("{\"\xFF\": 1}"), "not valid");
  refuses(with_length("{}"), "it holds nothing");
  refuses(beside(member("u", "U8", "3", "1, 4")), "overlap at byte 1");
  refuses(beside(member("u", "U8", "1", "3, 4")), "no tensor holds byte 2");
  refuses(beside(member("u", "U8", "1", "2, 3")), "no tensor holds byte 3");
  refuses(beside(member("u", "U8", "3", "2, 5")), "leave the file");
  refuses(beside(member("u", "U8", "2", "4, 2")), "a start and then an end");
  refuses(beside(member("u", "U8", "2", "2")), "a start and then an end");
  refuses(beside(member("u", "F32", "2", "2, 4")), "need 8");
  refuses(beside(member("t", "U8", "2", "2, 4")), "listed twice");
  for (const char* shape :
       {"4294967296, 4294967296", "0, 4, 4611686018427387904", "2305843009213693952"}) {
    refuses(beside(member("u", "F32", shape, "2, 2"), "ab"), "overflows");
  }
  for (const char* number : {"-2", "2.0", "\"2\"", "null", "[2]", "9223372036854775808", "1e30"}) {
    refuses(beside(member("u", "U8", number, "2, 4")), "whole numbers");
  }
  refuses(beside(R"("u": 1)"), R"(must be an object with "dtype")");
  refuses(beside(R"("u": {"dtype": "U8", "dtype": "I8"})"), "twice");
  refuses(with_length('{' + member("t", "F8_E5M2", "2", "0, 2") + '}', "ab"), R"("F8_E5M2" [2])");
  refuses(with_length('{' + member("t", "U8", "2,1,1,1,1,1,1,1,1,1", "0, 2") + '}', "ab"),
          "more axes");
}

TEST_CASE("what safetensors allows in tensors that were not added is allowed", "[hostile]") {
  const Folder folder;
  for (const std::string metadata : {"null", R"({"format": "pt"})"}) {
    const std::string header = R"({"__metadata__": )" + metadata + ", " +
                               member("later", "F8_E4M3", "1,1,1,1,1,1,1,1,1,1", "2, 3") + ", " +
                               member("empty", "F32", "0", "2, 2") + ", " + good_member + "}   ";
    write_file(folder / "x", with_length(header, two_bytes + 'x'));
    CHECK(expect_loads(folder / "x", 2, {0}, one_tensor) == 0);
  }
}

TEST_CASE("huge and deep JSON is refused in bounded memory", "[hostile]") {
  const Folder folder;
  const auto refuses = [&](const fs::path& path, std::string_view words, std::uintmax_t slack) {
    const long before = allocated_bytes();
    CHECK_NOTHROW(expect_refused(path, 1, {words}, one_tensor));
    CHECK(static_cast<std::uintmax_t>(allocated_bytes() - before) < slack);
  };
  const auto header = [&](const std::string& start, std::string_view unit, std::size_t times) {
    std::string text = start;
    while (times-- > 0) text += unit;
    write_file(folder / "x", with_length(text));
    return folder / "x";
  };
  refuses(header(R"({"t": )", "[", 1 << 20), "nested more than 16", 2 << 20);
  refuses(header(R"({"__metadata__": )", R"({"a":)", 1 << 18), "nested more than 16", 2 << 20);
  refuses(header(R"({"t": {"shape": [)", "1,", 1 << 19), "too long", 2 << 20);
  refuses(header("{", std::string(1024, '\n'), 9 << 10), "more than 8 MiB", 48 << 20);

  write_file(folder / "x", std::string("\x01\xE1\xF5\x05\0\0\0\0", 8));  // 10^8 + 1
  fs::resize_file(folder / "x", 100'000'100);
  refuses(folder / "x", "100000001 bytes, past the limit", 1 << 20);
  fs::rename(folder / "x", folder / "manifest.json");
  refuses(folder.path, "past the limit", 1 << 20);
}

TEST_CASE("bad manifests are refused", "[hostile]") {
  const Folder folder;
  const fs::path path = folder / "model";
  save_sample(path, 1, 1);
  const fs::path part = files_in(path)[1];
  const std::string name = part.filename();
  const std::string good = contents_of(path / "manifest.json");
  const auto refuses = [&](std::string_view from, const std::string& to, std::string_view words) {
    write_file(path / "manifest.json", replaced(good, from, to));
    CHECK_NOTHROW(expect_refused(path, 2, {"manifest.json", words}));
  };
  // These would load, if they were followed.
  fs::copy(part, folder / name);
  fs::create_directory(path / "rankops-save-");
  for (const std::string& other : {"../" + name, part.native(), "rankops-save-/../../" + name,
                                   name + "\\u0000", std::string(".."), std::string()}) {
    refuses(name, other, "a name inside the directory");
  }
  refuses(R"("version": 1)", R"("version": 2)", "version 2, which is newer than version 1");
  refuses(good, R"({"parts": 7, "version": 3, "format": "rankops-checkpoint"})", "version 3");
  refuses(R"("version": 1)", R"("version": "1")", "whole number");
  refuses(R"("parts")", R"("other")", "lists no");
  refuses(R"("sharded_axis": 2)", R"("sharded_axis": 3)", "no axis");
  refuses(R"("shape": [)", R"("shape": [4294967296, 4294967296, )", "overflows");
  refuses(R"("weight")", R"("bias")", "twice");
  refuses("{", R"({"deep": )" + std::string(1000, '['), "nested");
}

TEST_CASE("tables whose numbers make no sense are refused", "[hostile]") {
  const Folder folder;
  const auto table = [](Sample& sample) { sample.table<Sgd, float>("t", 1, {0}); };
  const auto write = [&](const std::string& more, std::vector<Index> numbers) {
    write_file(folder / "x",
               with_length('{' + member("t.keys", "U64", "2", "0, 16") + ", " +
                               member("t.rows", "F32", "2, 1", "16, 24") + more + '}',
                           {reinterpret_cast<const char*>(numbers.data()), 8 * numbers.size()}));
    return folder / "x";
  };
  expect_refused(write(", " + member("t.steps", "I64", "", "24, 32"), {1, 2, 0, -1}), 2,
                 {"t.steps", "-1"}, table);
  expect_refused(write(", " + member("t.idle_steps", "I64", "2", "24, 40"), {1, 2, 0, 0, 1}), 2,
                 {"t.idle_steps", "0 steps"}, table);
}

TEST_CASE("a key that occurs twice is named, and the table stays as it was", "[hostile]") {
  const Folder folder;
  const auto refuses = [&](const std::vector<Index>& keys, Index twice) {
    const std::string count = std::to_string(keys.size());
    const std::string middle = std::to_string(8 * keys.size());
    const std::string end = std::to_string(12 * keys.size());
    write_file(
        folder / "x",
        with_length('{' + member("t.keys", "U64", count, "0, " + middle) + ", " +
                        member("t.rows", "F32", count + ", 1", middle + ", " + end) + '}',
                    std::string(reinterpret_cast<const char*>(keys.data()), 8 * keys.size()) +
                        std::string(4 * keys.size(), '\0')));
    for (const int nranks : {1, 3}) {
      CHECK_NOTHROW(expect_refused(folder / "x", nranks,
                                   {"the key " + std::to_string(twice) + " twice"},
                                   [](Sample& sample) { sample.table<Sgd, float>("t", 1, {0}); }));
    }
  };
  refuses({1, 2, 2, 4}, 2);
  refuses({0, 0, 0}, 0);
  std::vector<Index> many(50'000);  // several pieces, and keys that the filter takes for others
  std::iota(many.begin(), many.end(), 0);
  many.back() = 777;
  refuses(many, 777);
}

TEST_CASE("a key that is in two parts is refused", "[hostile]") {
  const Folder folder;
  const auto table = [](Sample& sample) { sample.table<Sgd, float>("t", 1, {0}); };
  save_sample(folder.path, 2, 1, table);
  const std::vector<fs::path> files = files_in(folder.path);
  const std::string second = contents_of(files[2]);
  const std::string copy = replaced(contents_of(files[1]), "0 of 2", "1 of 2");
  std::string manifest = contents_of(files[0]);
  const std::size_t last_part = manifest.rfind(R"("bytes")");
  write_file(files[2], copy);
  write_file(files[0],
             manifest.substr(0, last_part) + confirming(manifest.substr(last_part), second, copy));
  CHECK_NOTHROW(expect_refused(folder.path, 3, {"manifest.json", "twice"}, table));
}

/// Returns how many of these mutations of its seeds the target took.
template <class Target>
int accepted_mutations(Target& target, Index count) {
  const std::vector<std::string> seeds = target.seeds();
  for (const std::string& seed : seeds) REQUIRE(target.run(seed));
  int loaded = 0;
  for_seeds(count, [&](Random& random) {
    std::string input = seeds[static_cast<std::size_t>(random.between(0, std::ssize(seeds) - 1))];
    for (Index edits = random.between(1, 2); edits > 0; --edits) {
      const auto place = [&] {
        return static_cast<std::size_t>(random.between(1, std::ssize(input) - 1));
      };
      const std::size_t digit = input.find_first_of("0123456789", place());
      if (random.coin() && digit != std::string::npos) {
        input.replace(digit, 1,
                      random.pick({"0", "1", "8", "-1", "1,1", "[]", "9223372036854775807"}));
      } else if (random.coin()) {
        input[place()] = static_cast<char>(random.between(0, 255));
      } else {
        const std::string copied =
            input.substr(place(), static_cast<std::size_t>(random.between(0, 30)));
        const std::size_t at = place();
        input.replace(at, static_cast<std::size_t>(random.between(0, 30)), copied);
      }
    }
    loaded += target.run(input) ? 1 : 0;
  });
  return loaded;
}

TEST_CASE("seeded mutations load, or are refused with nothing changed", "[hostile]") {
  FuzzTarget target;
  const int loaded = accepted_mutations(target, 800);
  CHECK(loaded > 10);
  CHECK(loaded < 400);
}

}  // namespace rankops::test
