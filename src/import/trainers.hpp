#pragma once

#include "foreign_settings.hpp"

namespace pptrain {

void import_axolotl(ForeignSettings& from, int gpus);
void import_axolotl_data(ForeignSettings& from, bool pairs);

void import_llama_factory(ForeignSettings& from, int gpus);
/// `stage` is sft, pt or dpo.
void import_llama_factory_data(ForeignSettings& from, const std::string& stage);
/// LLaMA-Factory writes a list as one text with commas.
Words comma_separated(ForeignSettings& from, const std::string& key);

}  // namespace pptrain
