#include "pptrain/formats/yaml.hpp"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <sstream>

#include "pptrain/base/numbers.hpp"

namespace pptrain {
namespace {

constexpr size_t largest_yaml = 16 * mebibyte;
constexpr int deepest_yaml = 64;
constexpr int64_t most_yaml_values = 1'000'000;

template <class Number>
std::optional<Number> number_in(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

/// yaml-cpp leaves the type of a scalar to its reader.
Json typed_scalar(const YAML::Node& node) {
  const std::string& text = node.Scalar();
  if (node.Tag() == "!" || node.Tag().ends_with(":str")) return text;
  if (bool truth = false; text.size() > 1 && YAML::convert<bool>::decode(node, truth)) return truth;
  if (text.starts_with('_')) return text;
  std::string digits = text.substr(text.starts_with('+') ? 1 : 0);
  std::erase(digits, '_');
  if (const auto whole = number_in<int64_t>(digits)) return *whole;
  const auto real = number_in<double>(digits);
  return real && std::isfinite(*real) ? Json(*real) : Json(text);
}

/// A few lines of aliases can stand for any amount, so it counts what it makes.
class YamlConverter {
 public:
  Json convert(const YAML::Node& node, int depth) {
    if (depth > deepest_yaml) refuse("it nests deeper than {} levels", deepest_yaml);
    if (node.IsScalar()) bytes_ += node.Scalar().size();
    if (++values_ > most_yaml_values || bytes_ > largest_yaml) refuse("with its aliases written out, it is too large");
    if (node.IsScalar()) return typed_scalar(node);
    if (node.IsMap()) return convert_map(node, depth);
    if (!node.IsSequence()) return nullptr;
    Json items = Json::array();
    for (const YAML::Node& item : node) items.push_back(convert(item, depth + 1));
    return items;
  }

 private:
  Json convert_map(const YAML::Node& node, int depth) {
    Json map = Json::object();
    for (const auto& entry : node) {
      Json value = convert(entry.second, depth + 1);
      const std::string& key = entry.first.Scalar();
      bytes_ += key.size();
      if (key != "<<") {
        map[key] = std::move(value);
        continue;
      }
      for (const Json& merged : value.is_array() ? value : Json::array({value})) {
        if (!merged.is_object()) refuse("line {}: << must name a mapping", entry.first.Mark().line + 1);
        for (const auto& [name, item] : merged.items()) map.emplace(name, item);
      }
    }
    return map;
  }

  int64_t values_ = 0;
  size_t bytes_ = 0;
};

/// To YAML a carriage return alone ends a line too, but not to yaml-cpp.
std::string with_line_feeds(std::string text) {
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  return text;
}

void check_yaml_size(size_t size, const std::string& origin) {
  if (size > largest_yaml) refuse("{} is larger than 16 MiB, which is the limit for YAML", origin);
}

}  // namespace

Json parse_yaml(const std::string& text, const std::string& origin) {
  check_yaml_size(text.size(), origin);
  try {
    Json content = YamlConverter().convert(YAML::Load(with_line_feeds(text)), 0);
    std::ignore = content.dump();  // it fails for text that is not UTF-8
    return content;
  } catch (const YAML::Exception& error) {
    refuse("{}, line {}: it is not YAML ({:.100}). Repair it", origin, error.mark.line + 1, error.msg);
  } catch (const Json::exception&) {
    refuse("{} is not UTF-8. Save it so", origin);
  } catch (const Refusal& refusal) {
    refuse("{}: {}", origin, refusal.what());
  }
}

std::optional<std::string> front_matter_of(const fs::path& markdown) {
  std::string text = with_line_feeds(read_file(markdown));
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  std::istringstream lines(text);
  std::string header;
  bool opened = false;
  for (std::string line; std::getline(lines, line); header += '\n') {
    const std::string_view content = std::string_view(line).substr(0, line.find_last_not_of(" \t\r") + 1);
    if (content == "---") {
      if (std::exchange(opened, true)) return header;
    } else if (opened) {
      header += line;
    } else if (!content.empty()) {
      break;
    }
  }
  return std::nullopt;
}

Json read_yaml_file(const fs::path& file) {
  if (fs::is_regular_file(file)) check_yaml_size(fs::file_size(file), file.string());
  return parse_yaml(read_file(file), file.string());
}

}  // namespace pptrain
