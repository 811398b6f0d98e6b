#include <boost/algorithm/string/split.hpp>
#include <boost/algorithm/string/trim.hpp>

#include "common.hpp"
#include "targets.hpp"
#include "trainers.hpp"

namespace pptrain {
namespace {

constexpr std::string_view harmless_in_llama_factory =
    " do_train do_eval preprocessing_* overwrite_cache overwrite_output_dir cache_dir plot_loss compute_accuracy "
    "per_device_eval_batch_size eval_on_each_dataset data_shared_file_system flash_attn use_unsloth use_unsloth_gc "
    "enable_liger_kernel use_v1_kernels disable_gradient_checkpointing use_reentrant_gc upcast_layernorm "
    "upcast_lmhead_output pure_bf16 use_fast_tokenizer print_param_status quantization_device_map *_hub_token "
    "image_*_pixels video_* media_dir";

constexpr std::string_view off_by_default_in_llama_factory =
    "pissa_init pissa_convert use_* shift_attn resize_vocab split_special_tokens streaming train_from_scratch "
    "pref_ftx pref_bco_weight dpo_label_smoothing neftune_noise_alpha group_by_length load_best_model_at_end "
    "freeze_language_model do_predict predict_with_generate push_to_hub label_smoothing_factor moe_aux_loss_coef";

void carry_llama_factory_model(ForeignSettings& from) {
  carry_model_path(from, "model_name_or_path", "model_revision");
  carry_bits(from, "quantization_bit", from.count("quantization_bit").value_or(0));
  if (!is_among(from.text("quantization_method").value_or("bnb"), "bnb bitsandbytes")) {
    from.note("quantization_method", nf4_difference);
  }
  from.note_unless("quantization_type", "nf4", nf4_difference);
  from.note_unless("double_quantization", false, nf4_difference);
  if (from.has("add_tokens")) from.note("add_tokens", "they are added as special tokens.");
  Words added;
  for (const char* key : {"add_tokens", "add_special_tokens", "new_special_tokens"}) {
    std::ranges::copy(comma_separated(from, key), std::back_inserter(added));
  }
  if (!added.empty()) from.draft().set("model.add_tokens", added);
  for (const char* key : {"freeze_vision_tower", "freeze_multi_modal_projector"}) {
    from.note_unless(key, true, "pptrain trains only the text model.");
  }
  from.note_unless("additional_target", nullptr, whole_weights_difference);
}

void carry_llama_factory_adapter(ForeignSettings& from) {
  const Words adapters = comma_separated(from, "adapter_name_or_path");
  const bool starts_anew = from.flag("create_new_adapter");
  if (adapters.size() > (starts_anew ? 0 : 1)) {
    from.note(
        "adapter_name_or_path",
        "pptrain merges no adapters into the model as it loads. Merge them first, and name the result in model.path.");
  }
  if (!adapters.empty() && !starts_anew) {
    return carry_starting_adapter(from, adapters.back(), "lora_rank lora_alpha lora_target use_rslora use_dora");
  }
  const int64_t rank = from.count("lora_rank").value_or(8);
  from.draft().set("lora.rank", rank);
  from.carry("lora_alpha", "lora.alpha", 2 * rank);
  from.carry("lora_dropout", "lora.dropout");
  if (from.flag("use_rslora")) from.draft().set("lora.rslora", true);
  if (from.flag("use_dora")) from.draft().set("lora.dora", true);
  ForeignTargets targets{"lora_target"};
  targets.names = comma_separated(from, targets.key);
  targets.all_linear = targets.names.empty() || targets.names == Words{"all"};
  if (targets.all_linear) targets.names.clear();
  carry_targets(targets, from.draft());
}

void carry_llama_factory_batch(ForeignSettings& from, int gpus, const std::string& stage) {
  const int64_t length = from.count("cutoff_len").value_or(2048);
  from.draft().set("train.max_length", length);
  from.draft().set("train.long_examples", "cut");
  const bool keeps_apart = from.flag("neat_packing");
  const bool packs = (from.flag("packing", stage == "pt") || keeps_apart) && stage != "dpo";
  if (packs && !keeps_apart) from.note("packing", "packed examples never attend to each other, as with neat_packing.");
  const int64_t per_gpu =
      from.count("per_device_train_batch_size").value_or(8) * from.count("gradient_accumulation_steps").value_or(1);
  carry_batch(from, "per_device_train_batch_size", per_gpu, gpus, packs ? std::optional(length) : std::nullopt);
  if (from.flag("disable_shuffling")) from.draft().set("train.shuffle", false);
}

}  // namespace

Words comma_separated(ForeignSettings& from, const std::string& key) {
  Words found;
  for (const std::string& text : from.words(key)) {
    Words parts;
    for (const std::string& part : boost::split(parts, text, [](char letter) { return letter == ','; })) {
      if (std::string word = boost::trim_copy(part); !word.empty()) found.push_back(std::move(word));
    }
  }
  return found;
}

void import_llama_factory(ForeignSettings& from, int gpus) {
  if (from.text("finetuning_type").value_or("lora") != "lora") {
    refuse("finetuning_type is not lora, and pptrain trains only that. Set it, and a learning rate that suits it");
  }
  const std::string stage = from.text("stage").value_or("sft");
  if (!is_among(stage, "sft pt dpo")) refuse_objective("stage: " + stage);
  const std::string loss = from.text("pref_loss").value_or("sigmoid");
  if (stage == "dpo" && loss != "sigmoid") refuse_objective("pref_loss: " + loss);

  carry_llama_factory_model(from);
  carry_llama_factory_adapter(from);
  import_llama_factory_data(from, stage);
  carry_duration(from, "num_train_epochs", 3);
  carry_llama_factory_batch(from, gpus, stage);
  if (stage == "dpo") {
    from.carry("pref_beta", "train.dpo_beta");
    if (from.draft().has("lora.init_from")) from.draft().set("train.dpo_reference", "base");
  }
  from.carry("learning_rate", "optimizer.learning_rate", 5e-5);
  carry_schedule(from, "lr_scheduler_type", "linear", 0);
  carry_optimizer(from, "optim");
  carry_saving(from);
  from.finish(fmt::format("{}{}", harmless_training_arguments, harmless_in_llama_factory),
              off_by_default_in_llama_factory);
}

}  // namespace pptrain
