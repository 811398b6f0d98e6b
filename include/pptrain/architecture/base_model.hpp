#pragma once

// Which frozen weights an adapter was trained on.

#include <stop_token>

#include "pptrain/architecture/model_weights.hpp"
#include "pptrain/formats/checkpoint.hpp"

namespace pptrain {

/// In an adapter's folder.
inline constexpr const char* base_model_file = "base_model.json";

/// What is not known is empty, as for an adapter that PEFT wrote.
struct BaseModel {
  std::string revision;  ///< on the Hub
  std::optional<Quantization> quantization;
  std::map<std::string, std::string> digests;  ///< by tensor

  /// Refuses a tensor that the adapter's model had with other values.
  void require_digest(const std::string& tensor, const std::string& digest) const;
  bool needs_comparing(const ModelFiles& files) const {
    return !digests.empty() && (revision.empty() || revision != files.revision());
  }
  /// Reads and checks every tensor. Returns early on `stop`.
  void require_weights(ModelWeights& weights, const ModelSpec& spec, const std::stop_token& stop = {}) const;
};

BaseModel base_model_in(const Identity& identity);
/// From the adapter's folder or, if that lacks the file, from the checkpoints beside it.
BaseModel base_model_of(const fs::path& adapter);
/// The content of base_model_file.
std::string base_model_text(const BaseModel& base);

}  // namespace pptrain
