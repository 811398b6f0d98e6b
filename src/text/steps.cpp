#include "steps.hpp"

#include "pptrain/formats/json.hpp"
#include "regex.hpp"

namespace pptrain {
namespace {

constexpr std::string_view gpt2_words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// Calls `visit(part, is_match)` for the matches and for what lies between them.
template <class Visitor>
void for_each_part(const Regex& pattern, const Piece& piece, const Visitor& visit) {
  size_t done = 0;
  while (const auto match = pattern.find(piece.text, done)) {
    visit(piece.part(done, match->begin), false);
    visit(piece.part(match->begin, match->end), true);
    done = match->end;
  }
  visit(piece.part(done, piece.text.size()), false);
}

/// New text, in which inserted bytes take the mark of what they stand for.
class Rewritten {
 public:
  void copy(const Piece& piece) {
    text_ += piece.text;
    marks_ += piece.marks;
  }
  void insert(std::string_view text, const Piece& place) {
    text_ += text;
    marks_.append(text.size(), place.marks.front());
  }
  Piece in_place_of(const Piece& piece) const { return {text_, marks_, piece.starts_text, {}}; }

 private:
  std::string text_;
  std::string marks_;
};

TextStep split(const Regex& pattern, bool keep_matches = true, bool keep_others = true) {
  return [=](const Piece& piece, const PieceSink& next) {
    for_each_part(pattern, piece, [&](const Piece& part, bool is_match) {
      if (is_match ? keep_matches : keep_others) next(part);
    });
  };
}

TextStep replace(const Regex& pattern, const std::string& content) {
  return [=](const Piece& piece, const PieceSink& next) {
    Rewritten result;
    for_each_part(pattern, piece, [&](const Piece& part, bool is_match) {
      is_match ? result.insert(content, part) : result.copy(part);
    });
    next(result.in_place_of(piece));
  };
}

enum class Prepend : uint8_t { always, if_missing, if_missing_at_start };

TextStep prepend(const std::string& prefix, Prepend when) {
  return [=](const Piece& piece, const PieceSink& next) {
    if (when != Prepend::always && piece.text.starts_with(prefix)) return next(piece);
    if (when == Prepend::if_missing_at_start && !piece.starts_text) return next(piece);
    Rewritten result;
    result.insert(prefix, piece);
    result.copy(piece);
    next(result.in_place_of(piece));
  };
}

Regex pattern_of(const Json& part) {
  const Json& pattern = part.at("pattern");
  return pattern.contains("String") ? Regex::literal(pattern.at("String").get<std::string>())
                                    : Regex(pattern.at("Regex").get<std::string>());
}

void add_metaspace(const Json& part, std::vector<TextStep>& steps) {
  const std::string space = part.at("replacement");
  const auto scheme =
      field_or<std::string>(part, "prepend_scheme", field_or(part, "add_prefix_space", true) ? "always" : "never");
  steps.push_back(replace(Regex(" "), space));
  if (scheme != "never") {
    steps.push_back(prepend(space, scheme == "first" ? Prepend::if_missing_at_start : Prepend::if_missing));
  }
  if (field_or(part, "split", true)) steps.push_back(split(Regex(fmt::format("{0}[^{0}]*", space))));
}

}  // namespace

void refuse_part(std::string_view kind, const Json& part) {
  refuse(
      "pptrain does not support this {}: {:.200}. Tokenize the data yourself, and give records of input_ids and labels",
      kind, part.dump(-1, ' ', true));
}

std::vector<const Json*> parts_of(const Json& part, const char* list_name) {
  if (part.is_null()) return {};
  if (part.at("type") != "Sequence") return {&part};
  std::vector<const Json*> parts;
  for (const Json& child : part.at(list_name)) std::ranges::copy(parts_of(child, list_name), std::back_inserter(parts));
  return parts;
}

std::vector<TextStep> read_normalizer(const Json& normalizer) {
  std::vector<TextStep> steps;
  for (const Json* part : parts_of(normalizer, "normalizers")) {
    if (part->at("type") == "Prepend") {
      steps.push_back(prepend(part->at("prepend"), Prepend::always));
    } else if (part->at("type") == "Replace") {
      steps.push_back(replace(pattern_of(*part), part->at("content")));
    } else {
      refuse_part("normalizer", *part);
    }
  }
  return steps;
}

PreTokenizer read_pre_tokenizer(const Json& pre_tokenizer) {
  PreTokenizer result;
  for (const Json* part : parts_of(pre_tokenizer, "pretokenizers")) {
    const Json& type = part->at("type");
    const Json& behavior = field(*part, "behavior");
    if (result.byte_level) refuse_part("pre-tokenizer after ByteLevel", *part);
    if (type == "ByteLevel") {
      result.byte_level = true;
      if (field_or(*part, "add_prefix_space", true)) result.steps.push_back(prepend(" ", Prepend::if_missing));
      if (field_or(*part, "use_regex", true)) result.steps.push_back(split(Regex(gpt2_words)));
    } else if (type == "Digits") {
      result.steps.push_back(split(Regex(field_or(*part, "individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)")));
    } else if (type == "Metaspace") {
      add_metaspace(*part, result.steps);
    } else if (type == "Split" && behavior == "Isolated") {
      result.steps.push_back(split(pattern_of(*part)));
    } else if (type == "Split" && behavior == "Removed") {
      const bool inverted = field_or(*part, "invert", false);
      result.steps.push_back(split(pattern_of(*part), inverted, !inverted));
    } else {
      refuse_part("pre-tokenizer", *part);
    }
  }
  return result;
}

void run_steps(std::span<const TextStep> steps, const Piece& piece, const PieceSink& sink) {
  if (piece.text.empty()) return;
  if (steps.empty() || piece.token) return sink(piece);
  const auto remaining = [&](const Piece& part) { run_steps(steps.subspan(1), part, sink); };
  steps.front()(piece, std::cref(remaining));
}

}  // namespace pptrain
