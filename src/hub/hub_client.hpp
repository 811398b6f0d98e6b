#pragma once

#include "download.hpp"
#include "hub_settings.hpp"
#include "pptrain/base/json.hpp"

namespace pptrain {

/// Hashes from the server become file names, so they must be nothing else.
bool is_hash(const std::string& text);

struct HubRepository {
  enum class Kind : uint8_t { model, dataset };
  Kind kind;
  std::string id;  ///< owner/name

  bool is_model() const { return kind == Kind::model; }
};

/// What the Hub says about one file of a repository.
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
HubAnswer ask_hub(const HubSettings& settings, const HubRepository& repository, const std::string& commit,
                  const std::string& file);

/// The commit that a branch, a tag or the start of a hash stands for.
std::string ask_commit(const HubSettings& settings, const HubRepository& dataset, const std::string& revision);
/// The entries of all pages of the Hub's listing, for files and folders at any depth.
Json ask_tree(const HubSettings& settings, const HubRepository& dataset, const std::string& commit);

}  // namespace pptrain
