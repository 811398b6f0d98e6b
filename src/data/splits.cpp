#include "splits.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>

#include "pptrain/base/error.hpp"
#include "pptrain/text/unicode.hpp"

namespace pptrain {
namespace {

/// Empty if the name has none of the words, or those of two splits.
std::string_view split_in(std::string_view name) {
  std::string_view found;
  for (const auto& [word, split] : split_words) {
    if (!has_word(name, word)) continue;
    if (!found.empty() && found != split) return {};
    found = split;
  }
  return found;
}

struct SplitFile {
  fs::path path;
  std::string lower;
  std::string_view split;  ///< train, validation or test
  std::string shard_of{};

  explicit SplitFile(const fs::path& file)
      : path(file),
        lower(boost::to_lower_copy(file.string())),
        split(split_in(fs::path(lower).parent_path().string())) {
    if (!split.empty()) return;
    const std::string name = fs::path(lower).filename();
    split = split_in(name);
    shard_of = split_of_shard(name);
  }

  bool is_held_out() const { return !split.empty() && split != "train"; }
};

template <class Test>
std::vector<SplitFile> those(const std::vector<SplitFile>& files, const Test& test) {
  std::vector<SplitFile> found;
  std::ranges::copy_if(files, std::back_inserter(found), test);
  return found;
}

std::vector<SplitFile> in_split(const std::vector<SplitFile>& files, const std::string& name) {
  const auto shards = those(files, [&](const SplitFile& file) { return file.shard_of == name; });
  const bool is_usual = name == "train" || name == "validation" || name == "test";
  return those(files, [&](const SplitFile& file) {
    if (!shards.empty() && !file.shard_of.empty()) return file.shard_of == name;
    return is_usual ? file.split == name : has_word(file.lower, name);
  });
}

[[noreturn]] void refuse_mixture(const DataSource& source, const SplitFile& one, const SplitFile& other) {
  const std::string_view example = one.shard_of.empty() ? one.split : one.shard_of;
  refuse(
      R"({} has files of different splits, such as {} and {}. Choose one, as in split = "{}", or take every file with split = "all")",
      source.path.string(), printable(one.path.string()), printable(other.path.string()), printable(example));
}

/// Such as train_sft and train_prefs, which the Hub takes for two splits.
std::vector<SplitFile> as_one_split(std::vector<SplitFile> files, const DataSource& source) {
  const auto shards = those(files, [](const SplitFile& file) { return !file.shard_of.empty(); });
  const auto change = std::ranges::adjacent_find(shards, std::not_equal_to(), &SplitFile::shard_of);
  if (change != shards.end()) refuse_mixture(source, change[0], change[1]);
  return files;
}

std::vector<SplitFile> named_split(const std::vector<SplitFile>& files, const DataSource& source) {
  const std::string name = boost::to_lower_copy(source.split);
  const bool has_splits = !std::ranges::all_of(files, &std::string_view::empty, &SplitFile::split);
  if (name == "all" || (name == "train" && !has_splits)) return files;
  std::vector<SplitFile> found = in_split(files, name);
  if (found.empty()) {
    refuse(R"({} has no file of the split "{}". The first is {}. Name a split that stands in their names)",
           source.path.string(), source.split, printable(files.front().path.string()));
  }
  return found;
}

std::vector<SplitFile> default_split(const std::vector<SplitFile>& files, const DataSource& source, SplitUse use) {
  const auto training = in_split(files, "train");
  const auto held_out = those(files, std::mem_fn(&SplitFile::is_held_out));
  if (use == SplitUse::as_matched) {
    if (!training.empty() && !held_out.empty()) refuse_mixture(source, training.front(), held_out.front());
    return files;
  }
  if (use == SplitUse::evaluation) {
    if (training.empty() || held_out.empty()) return files;
    const auto validation = in_split(files, "validation");
    return as_one_split(validation.empty() ? in_split(files, "test") : validation, source);
  }
  const auto is_loose = [](const SplitFile& file) { return file.split.empty() && file.shard_of.empty(); };
  const auto loose = those(files, is_loose);
  if (held_out.empty() && (training.empty() || !loose.empty())) return files;
  if (!loose.empty()) refuse_mixture(source, (training.empty() ? held_out : training).front(), loose.front());
  if (training.empty()) {
    refuse(R"({} has no training split, but files such as {}. To train on those, set split = "all")",
           source.path.string(), printable(held_out.front().path.string()));
  }
  return as_one_split(training, source);
}

}  // namespace

bool has_word(std::string_view name, std::string_view word) {
  const auto parts = [&](size_t at) {
    return at >= name.size() || std::string_view("-._ /0123456789").find(name[at]) != std::string_view::npos;
  };
  for (size_t at = 0; (at = name.find(word, at)) != std::string_view::npos; ++at) {
    if ((at == 0 || parts(at - 1)) && parts(at + word.size())) return true;
  }
  return false;
}

std::string split_of_shard(const std::string& name) {
  const bool is_shard = fnmatch("*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*", name.c_str(), 0) == 0;
  return is_shard ? name.substr(0, name.rfind("-of-") - 6) : "";
}

std::vector<fs::path> files_of_split(const std::vector<fs::path>& files, const DataSource& source, SplitUse use) {
  const std::vector<SplitFile> all(files.begin(), files.end());
  std::vector<fs::path> chosen;
  for (const SplitFile& file : source.split.empty() ? default_split(all, source, use) : named_split(all, source)) {
    chosen.push_back(file.path);
  }
  return chosen;
}

}  // namespace pptrain
