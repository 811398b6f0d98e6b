#include "targets.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fmt/ranges.h>
#include <pcre2.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <set>

#include "pptrain/architecture/model_spec.hpp"
#include "pptrain/hub/model_files.hpp"

namespace pptrain {
namespace {

/// Matches as Python's re.fullmatch does.
class ModulePattern {
 public:
  explicit ModulePattern(const ForeignTargets& wanted) : key_(wanted.key) {
    int error = 0;
    PCRE2_SIZE offset = 0;
    const std::string limited = "(*LIMIT_MATCH=100000)" + wanted.pattern;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(limited.data()), limited.size(),
                              PCRE2_ANCHORED | PCRE2_ENDANCHORED, &error, &offset, nullptr));
    if (!code_) refuse("{} is no regular expression. Repair it, or write a list of names", key_);
  }

  bool matches(const std::string& name) const {
    const int result =
        pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(name.data()), name.size(), 0, 0, match_.get(), nullptr);
    if (result < PCRE2_ERROR_NOMATCH) refuse("{} takes too long to match. Write a list of names", key_);
    return result >= 0;
  }

 private:
  std::string key_;
  std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code_{nullptr, pcre2_code_free};
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match_{pcre2_match_data_create(1, nullptr),
                                                                             pcre2_match_data_free};
};

/// Tells which weights PEFT would adapt, and remembers which names were of use.
class TargetMatcher {
 public:
  explicit TargetMatcher(const ForeignTargets& wanted)
      : wanted_(wanted), pattern_(wanted), unused_(wanted.names.begin(), wanted.names.end()) {}

  bool takes(const TensorSpec& weight) {
    if (weight.experts > 0) return wanted_.experts;
    const std::string module = boost::replace_first_copy(weight.projection->adapter_name, "base_model.model.", "");
    // Before transformers 4.52, multimodal models had the two in the other order.
    const std::string older = boost::replace_first_copy(module, "model.language_model.", "language_model.model.");
    bool taken = wanted_.all_linear || pattern_.matches(module) || pattern_.matches(older);
    for (const std::string& name : wanted_.names) {
      if (module != name && !module.ends_with("." + name)) continue;
      unused_.erase(name);
      taken = true;
    }
    return taken;
  }

  const std::set<std::string>& unused_names() const { return unused_; }

 private:
  const ForeignTargets& wanted_;
  ModulePattern pattern_;
  std::set<std::string> unused_;
};

void carry_for_model(const ForeignTargets& wanted, const ModelSpec& model, Draft& draft) {
  TargetMatcher matcher(wanted);
  std::set<std::string> taken_targets;
  std::set<int> layers;
  std::vector<const TensorSpec*> passed_over;
  for (const TensorSpec& weight : model.tensors.all()) {
    if (!weight.projection) continue;
    if (matcher.takes(weight)) {
      taken_targets.insert(weight.projection->target);
      layers.insert(weight.layer);
    } else {
      passed_over.push_back(&weight);
    }
  }
  if (layers.empty()) return draft.note(wanted.key, "it names no layer that pptrain adapts, so all are adapted.");

  Words targets = model.tensors.targets();
  const size_t left = std::erase_if(targets, [&](const std::string& name) { return !taken_targets.contains(name); });
  const bool lacks_experts = model.tensors.has_experts() && !wanted.experts;
  draft.set("lora.targets", left == 0 ? Json("all") : left == 1 && lacks_experts ? Json("dense") : Json(targets));
  const auto in_range = [&](int layer) { return layer >= *layers.begin() && layer <= *layers.rbegin(); };
  for (const TensorSpec* weight : passed_over) {
    if (!taken_targets.contains(weight->projection->target)) continue;
    if (in_range(weight->layer)) {
      draft.note(wanted.key,
                 "pptrain adapts the same targets in each layer of one range, which is more than this names.");
    } else {
      draft.set("lora.first_layer", *layers.begin());
      draft.set("lora.last_layer", *layers.rbegin());
    }
  }
  if (!matcher.unused_names().empty()) {
    draft.note(wanted.key, fmt::format("pptrain adapts no {} in this model.", fmt::join(matcher.unused_names(), ", ")));
  }
  if (lacks_experts && (wanted.all_linear || !matcher.unused_names().empty())) {
    draft.note(
        wanted.key,
        R"(the routers and the routed experts are not adapted, though with some versions of PEFT they were. "all" includes the experts.)");
  }
}

void carry_unchecked(const ForeignTargets& wanted, Draft& draft) {
  if (!wanted.pattern.empty())
    draft.note(wanted.key, "without the model, a pattern cannot be turned into lora.targets.");
  if (wanted.all_linear || !wanted.pattern.empty()) return draft.set("lora.targets", wanted.experts ? "all" : "dense");
  Words targets;
  for (const std::string& name : wanted.names) targets.push_back(name.substr(name.rfind('.') + 1));
  if (wanted.experts) targets.emplace_back(experts_target);
  draft.set("lora.targets", targets);
}

}  // namespace

void carry_targets(const ForeignTargets& wanted, Draft& draft) {
  std::optional<ModelSpec> model;
  try {
    model = read_model_spec(config_json_of(*open_model(draft.model_path())));
  } catch (const std::runtime_error& error) {
    draft.note(wanted.key, fmt::format("it was not checked against the model. {}.", error.what()));
  }
  model ? carry_for_model(wanted, *model, draft) : carry_unchecked(wanted, draft);
}

}  // namespace pptrain
