#pragma once

#include <nlohmann/json_fwd.hpp>

#include "pptrain/config/adapter_choice.hpp"
#include "pptrain/data/dataset.hpp"
#include "pptrain/generate/generation.hpp"
#include "pptrain/runtime/loaded_model.hpp"

namespace pptrain {

class AnswerText;

struct ExactMatchSettings {
  std::optional<fs::path> answers_file{};
  std::optional<int64_t> most_tokens{};
  std::optional<int64_t> most_sequences{};
};

/// Asks for the last answer of each evaluation example, and compares. All ranks make each call.
class ExactMatch {
 public:
  /// Only rank 0 needs the data set.
  ExactMatch(const World& world, const Config& config, const AdapterChoice& adapter, LoadedModel& model,
             const Dataset& dataset, const ExactMatchSettings& settings);
  ~ExactMatch();

  PlanRequest request(const Workload& workload) const;
  /// Once the model is loaded. On rank 0 it writes the answers, and returns the shares of exact matches.
  nlohmann::json run() const;

 private:
  struct Reference {
    const NamedSet* set;
    std::vector<int32_t> answer;
  };

  void add_set(const Dataset& dataset, const NamedSet& set, int64_t max_length);

  const World& world_;
  LoadedModel& model_;
  bool with_adapter_;
  fs::path answers_file_;
  GenerationSettings settings_;
  Prompts prompts_;
  std::unique_ptr<const AnswerText> text_;
  std::vector<Reference> references_;
};

}  // namespace pptrain
