#include "decoder.hpp"

#include <fmt/ranges.h>

#include <charconv>

#include "byte_spelling.hpp"
#include "pptrain/base/json.hpp"
#include "pptrain/text/unicode.hpp"
#include "steps.hpp"

namespace pptrain {
namespace {

using Tokens = std::vector<std::string>;

std::string joined(const Tokens& tokens, std::string_view between = "") {
  return fmt::format("{}", fmt::join(tokens, between));
}

/// The byte of a token such as <0x0A>.
std::optional<char> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

/// A run of bytes that is not UTF-8 as a whole becomes one U+FFFD for each of them.
Tokens with_bytes_joined(const Tokens& tokens) {
  Tokens result;
  std::string bytes;
  const auto end_run = [&] {
    if (!is_utf8(bytes)) {
      result.insert(result.end(), bytes.size(), "\ufffd");
    } else if (!bytes.empty()) {
      result.push_back(bytes);
    }
    bytes.clear();
  };
  for (const std::string& token : tokens) {
    if (const auto byte = fallback_byte(token)) {
      bytes += *byte;
    } else {
      end_run();
      result.push_back(token);
    }
  }
  end_run();
  return result;
}

void strip_ends(const Json& part, std::string& token) {
  const std::string content = part.at("content");
  if (content.empty()) return;
  for (int left = part.at("start"); left > 0 && token.starts_with(content); --left) token.erase(0, content.size());
  for (int left = part.at("stop"); left > 0 && token.ends_with(content); --left) {
    token.resize(token.size() - content.size());
  }
}

void restore_spaces(const Json& part, Tokens& tokens) {
  const Regex space = Regex::literal(part.at("replacement").get<std::string>());
  const std::vector inner{replace(space, " ")};
  const std::vector first{replace(space, prepend_scheme_of(part) == "never" ? " " : "")};
  for (std::string& token : tokens) token = rewrite(&token == tokens.data() ? first : inner, token);
}

void decode_with(const Json& part, Tokens& tokens) {
  const Json& type = part.at("type");
  if (type == "ByteLevel") {
    for (std::string& token : tokens) token = spelled_bytes(token).value_or(token);
    tokens = {as_valid_utf8(joined(tokens))};
  } else if (type == "Replace") {
    const std::vector<TextStep> steps = read_normalizer(part);
    for (std::string& token : tokens) token = rewrite(steps, token);
  } else if (type == "ByteFallback") {
    tokens = with_bytes_joined(tokens);
  } else if (type == "Fuse") {
    tokens = {joined(tokens)};
  } else if (type == "Strip") {
    for (std::string& token : tokens) strip_ends(part, token);
  } else if (type == "Metaspace") {
    restore_spaces(part, tokens);
  } else {
    refuse_part("decoder", part);
  }
}

}  // namespace

std::string run_decoder(const Json& decoder, std::vector<std::string> tokens) {
  try {
    for (const Json* part : parts_of(decoder, "decoders")) decode_with(*part, tokens);
  } catch (const Json::exception& error) {
    refuse("the decoder in tokenizer.json: {}. Repair the file, or download it again", reason_of(error));
  }
  return joined(tokens, decoder.is_null() ? " " : "");
}

}  // namespace pptrain
