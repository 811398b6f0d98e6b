#pragma once

#include "download.hpp"
#include "hub_settings.hpp"

namespace pptrain {

/// Hashes from the server become file names, so they must be nothing else.
bool is_hash(const std::string& text);

/// What the Hub says about one file of a model.
struct HubAnswer {
  enum class Kind : uint8_t {
    found,
    absent,           ///< in the Hub's own words, so it may be noted in the cache
    absent_at_mirror  ///< a server that has the model answers with a bare 404
  };
  Kind kind = Kind::found;
  std::string commit{};
  Download download{};
};

/// An empty `commit` asks for the newest. Every other answer is thrown, with its cause and remedy.
HubAnswer ask_hub(const HubSettings& settings, const std::string& model, const std::string& commit,
                  const std::string& file);

}  // namespace pptrain
