#include "draft.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <sstream>

#include "pptrain/config/config.hpp"
#include "pptrain/text/unicode.hpp"

namespace pptrain {
namespace {

constexpr size_t comment_width = 116;

/// JSON's strings, numbers and lists are TOML too, but for one control character.
std::string as_toml(const DraftTable& value) {
  if (!value.is_array()) return boost::replace_all_copy(value.dump(), "\x7f", "\\u007f");
  std::vector<std::string> items;
  std::ranges::transform(value, std::back_inserter(items), as_toml);
  return fmt::format("[{}]", fmt::join(items, ", "));
}

std::string as_comment(const std::string& text, std::string_view first_indent, std::string_view indent) {
  std::string comment;
  std::string line = fmt::format("#{}", first_indent);
  std::istringstream words(printable(text));
  for (std::string word; words >> word; line += " " + word) {
    if (line.size() + word.size() > comment_width) comment += std::exchange(line, fmt::format("#{}", indent)) + "\n";
  }
  return comment + line + "\n";
}

/// Collects the text, and the same settings in the form of --set.
struct TomlWriter {
  std::string text;
  std::vector<std::string> settings{};

  void add(const std::string& prefix, const std::string& key, const DraftTable& value) {
    text += fmt::format("{} = {}\n", key, as_toml(value));
    settings.push_back(fmt::format("{}{}={}", prefix, key, as_toml(value)));
  }

  void add_table(const std::string& name, const DraftTable& keys) {
    std::string header = fmt::format("\n[{}]\n", name);
    for (const auto& [key, value] : keys.items()) {
      if (!key.starts_with(name + ".")) continue;
      text += std::exchange(header, "");
      add(name + ".", key.substr(name.size() + 1), value);
    }
  }

  void add_sources(const std::string& name, const std::vector<DraftTable>& sources) {
    for (size_t i = 0; i < sources.size(); ++i) {
      text += fmt::format("\n[[{}]]\n", name);
      for (const auto& [key, value] : sources[i].items()) add(fmt::format("{}.{}.", name, i), key, value);
    }
  }
};

}  // namespace

void Draft::note(const std::string& their_key, std::string_view difference) {
  const std::string line = printable(fmt::format("{:.200}: {:.1000}", their_key, difference));
  if (notes_.empty() || notes_.back() != line) notes_.push_back(line);
}

ImportedConfig Draft::finish(const std::string& title) const {
  if (data_.empty()) refuse("it names no data to train on. Import the file of a training job");
  TomlWriter writer{as_comment(title, "", "")};
  if (!notes_.empty())
    writer.text += "#\n# These settings were not carried over as they are, so the result will differ:\n";
  for (const std::string& line : notes_) writer.text += as_comment(line, " -", "  ");
  if (!left_out_.empty()) {
    writer.text +=
        "#\n" + as_comment(fmt::format("Left out, since they change only speed, memory, rounding or reports: {}.",
                                       fmt::join(left_out_, ", ")),
                           "", "");
  }
  writer.text += "\n";
  writer.add("", "output_dir", keys_.at("output_dir"));
  for (const char* name : {"model", "lora"}) writer.add_table(name, keys_);
  writer.add_sources("data", data_);
  writer.add_sources("eval_data", eval_data_);
  for (const char* name : {"train", "optimizer", "checkpoint"}) writer.add_table(name, keys_);
  try {
    config_from_overrides(writer.settings);
  } catch (const Refusal& refusal) {
    refuse("{}", boost::replace_first_copy(std::string(refusal.what()), "--set: ", "in pptrain's terms, "));
  }
  return {writer.text, notes_};
}

}  // namespace pptrain
