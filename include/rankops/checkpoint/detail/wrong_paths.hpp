// Tells a user whose path is nearly right what it names, and what to pass instead.
#pragma once

#include "rankops/checkpoint/detail/manifest.hpp"

namespace rankops::detail {

inline constexpr const char* split_model_advice =
    "of a Hugging Face model that is split over several files; load each .safetensors file by its "
    "own path, into the entries that it holds";

inline constexpr const char* conversion_advice =
    "; convert it in Python, with safetensors' save_file, and pass that file";

/// Returns unless the file is one that is often mistaken for a safetensors file.
inline void refuse_other_formats(const File& file) {
  constexpr Index examined = 4096;
  const Path& path = file.path();
  const std::string start = file.read_text(0, lesser(file.fingerprint().bytes, examined));
  // The length of a header is below 2³², so its high bytes are zeros.
  if (start.size() >= 8 && start.compare(4, 4, std::string(4, '\0')) == 0) return;
  const auto holds = [&](const char* text) { return start.find(text) != std::string::npos; };
  if (path.filename() == manifest_name || holds(checkpoint_format.name)) {
    refuse_file(path, "it is the manifest of a checkpoint; pass the directory that holds it");
  }
  if (holds("\"weight_map\"")) refuse_file(path, "it is the index ", split_model_advice);
  if (path.extension() == ".json") {
    refuse_file(path, "it is JSON; pass a checkpoint's directory, or a .safetensors file");
  }
  if (start.starts_with("version https://git-lfs")) {
    refuse_file(path, "it is a pointer of Git LFS; run `git lfs pull` to get the file itself");
  }
  if (start.starts_with("PK\3\4")) {
    refuse_file(path, "it is a zip archive, as torch.save and numpy.savez write",
                conversion_advice);
  }
  if (start.starts_with("\x93NUMPY")) refuse_file(path, "it is a NumPy array", conversion_advice);
}

/// For a directory that has no manifest. It names the likeliest thing inside.
[[noreturn]] inline void refuse_without_manifest(const Path& directory) {
  std::vector<std::string> names = names_in(directory);
  std::ranges::sort(names);
  const auto advise = [&](const auto& fits, const char* advice, const char* more = "") {
    const auto found = std::ranges::find_if(names, fits);
    if (found == names.end()) return;
    refuse_file(directory, "it has no ", manifest_name, ", but ", in_quotes(*found), advice, more);
  };
  advise([](const std::string& name) { return name.starts_with(reserved_prefix); },
         ", so its first save never finished, or its manifest was moved");
  advise([](const std::string& name) { return name.ends_with(".safetensors.index.json"); },
         ", the index ", split_model_advice);
  advise([](const std::string& name) { return name.ends_with(".safetensors"); },
         ", as a Hugging Face model has; pass the path of that file");
  advise(
      [&](const std::string& name) {
        return name != ".." && ::access((directory / name / manifest_name).c_str(), F_OK) == 0;
      },
      ", which has one; pass the path of that directory");
  refuse_call(directory / manifest_name, "open it", ENOENT);
}

}  // namespace rankops::detail
