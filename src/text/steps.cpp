#include "steps.hpp"

#include "nfc.hpp"
#include "pptrain/base/json.hpp"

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

TextStep split(const Regex& pattern, bool keep_matches = true, bool keep_others = true) {
  return [=](const Piece& piece, const PieceSink& next) {
    for_each_part(pattern, piece, [&](const Piece& part, bool is_match) {
      if (is_match ? keep_matches : keep_others) next(part);
    });
  };
}

/// Each match ends the part before it, unless that part is a match itself.
TextStep split_after(const Regex& pattern) {
  return [=](const Piece& piece, const PieceSink& next) {
    size_t done = 0;
    while (const auto match = pattern.find(piece.text, done))
      next(piece.part(std::exchange(done, match->end), match->end));
    next(piece.part(done, piece.text.size()));
  };
}

enum class Prepend : uint8_t { always, if_missing, if_missing_at_start };

TextStep prepend(const std::string& prefix, Prepend when) {
  return [=](const Piece& piece, const PieceSink& next) {
    if (piece.origin == Origin::passage_start) return next(piece);
    if (when != Prepend::always && piece.text.starts_with(prefix)) return next(piece);
    if (when == Prepend::if_missing_at_start && piece.origin != Origin::text_start) return next(piece);
    Rewritten result;
    result.insert(prefix, piece.starts_marked());
    result.copy(piece);
    next(result.in_place_of(piece));
  };
}

Regex pattern_of(const Json& part) {
  const Json& pattern = part.at("pattern");
  return pattern.contains("String") ? Regex::literal(pattern.at("String").get<std::string>())
                                    : Regex(pattern.at("Regex").get<std::string>());
}

TextStep read_split(const Json& part) {
  const Json& behavior = field(part, "behavior");
  const bool inverted = field_or(part, "invert", false);
  if (behavior == "Isolated") return split(pattern_of(part));
  if (behavior == "Removed") return split(pattern_of(part), inverted, !inverted);
  if (behavior != "MergedWithPrevious" || inverted) refuse_part("pre-tokenizer", part);
  return split_after(pattern_of(part));
}

void add_metaspace(const Json& part, std::vector<TextStep>& steps) {
  const std::string space = part.at("replacement");
  const std::string scheme = prepend_scheme_of(part);
  steps.push_back(replace(Regex(" "), space));
  if (scheme != "never") {
    steps.push_back(prepend(space, scheme == "first" ? Prepend::if_missing_at_start : Prepend::if_missing));
  }
  if (field_or(part, "split", true)) steps.push_back(split(Regex(fmt::format("{0}[^{0}]*", space))));
}

}  // namespace

TextStep replace(const Regex& pattern, const std::string& content) {
  return [=](const Piece& piece, const PieceSink& next) {
    Rewritten result;
    for_each_part(pattern, piece, [&](const Piece& part, bool is_match) {
      is_match ? result.insert(content, part.starts_marked()) : result.copy(part);
    });
    next(result.in_place_of(piece));
  };
}

std::string prepend_scheme_of(const Json& metaspace) {
  return field_or<std::string>(metaspace, "prepend_scheme",
                               field_or(metaspace, "add_prefix_space", true) ? "always" : "never");
}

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
    } else if (part->at("type") == "NFC") {
      steps.emplace_back(compose_characters);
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
    if (result.byte_level) refuse_part("pre-tokenizer after ByteLevel", *part);
    if (type == "ByteLevel") {
      result.byte_level = true;
      if (field_or(*part, "add_prefix_space", true)) result.steps.push_back(prepend(" ", Prepend::if_missing));
      if (field_or(*part, "use_regex", true)) result.steps.push_back(split(Regex(gpt2_words)));
    } else if (type == "Digits") {
      result.steps.push_back(split(Regex(field_or(*part, "individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)")));
    } else if (type == "Metaspace") {
      add_metaspace(*part, result.steps);
    } else if (type == "Split") {
      result.steps.push_back(read_split(*part));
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

std::string rewrite(std::span<const TextStep> normalizer, std::string_view text) {
  std::string result;
  const std::string marks(text.size(), '\0');
  run_steps(normalizer, {text, marks, Origin::text_start, {}}, [&](const Piece& piece) { result = piece.text; });
  return result;
}

}  // namespace pptrain
