#pragma once

// What decides a run's results, so that a resume with anything else can be refused.

#include "pptrain/architecture/model_weights.hpp"
#include "pptrain/config/config.hpp"
#include "pptrain/formats/checkpoint.hpp"
#include "pptrain/model/model_setup.hpp"

namespace pptrain {

inline constexpr const char* template_date_key = "the chat template's date";

/// The run that a job continues. It is empty if there is none.
struct StoredRun {
  Identity identity;
  int64_t steps = 0;
};

/// All but the data, lora.init_from and the frozen weights.
Identity identity_of(const Config& config, ModelFiles& files, const ModelSetup& model);
/// The differences as text; empty if there are none. It ignores the stored digests of the frozen weights unless
/// `current` has them too.
std::string changes_between(const Identity& stored, const Identity& current, const Config& config);
void require_same_run(const Identity& stored, const Identity& current, const Config& config);
bool shares_revision(const Identity& stored, const Identity& current);
/// The setting that reads the data as the run of `stored` did, as the end of a sentence. Empty if no setting is needed.
std::string legacy_reading_advice(const Identity& stored, const Config& config);
[[noreturn]] void refuse_other_run(const Config& config, const std::string& difference);

}  // namespace pptrain
