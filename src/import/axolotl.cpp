#include <algorithm>
#include <set>

#include "common.hpp"
#include "targets.hpp"
#include "trainers.hpp"

namespace pptrain {
namespace {

constexpr std::string_view harmless_in_axolotl =
    " wandb_* use_wandb mlflow_* use_mlflow comet_* use_comet use_tensorboard use_otel_metrics otel_* strict "
    "dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory skip_prepare_dataset "
    "evals_per_epoch saves_per_epoch save_first_step eval_batch_size eval_sample_packing eval_table_size "
    "eval_max_new_tokens eval_causal_lm_metrics do_causal_lm_eval auto_resume_from_checkpoints hf_use_auth_token "
    "model_type tokenizer_type tokenizer_use_fast bfloat16 float16 torch_dtype pad_to_sequence_len "
    "sample_packing_group_size sample_packing_bin_size attn_implementation flash_attention flash_attn_* flash_optimum "
    "sdp_attention xformers_attention flex_attention flex_attn_compile_kwargs eager_attention fused_attn_kernel "
    "gemma4_hybrid_attn_impl liger_* cut_cross_entropy chunked_cross_entropy* tiled_mlp* lora_*_kernel use_kernels "
    "use_scattermoe use_sonicmoe experts_implementation activation_offloading qlora_sharded_model_loading lora_on_cpu "
    "experimental_skip_move_to_device gpu_memory_limit max_memory gc_steps profiler_steps torchdistx_path "
    "dp_shard_size dp_replicate_size expert_parallel_* freeze_mm_modules";

constexpr std::string_view off_by_default_in_axolotl =
    "gptq group_by_length lora_fan_in_fan_out resize_token_embeddings_to_32x dataset_exact_deduplication relora "
    "lr_quadratic_warmup neftune_noise_alpha curriculum_sampling sample_packing_sequentially load_best_model_at_end "
    "tokenizer_use_mistral_common streaming auto_find_batch_size merge_lora dpo_label_smoothing dpo_use_weighting";

void carry_axolotl_tokens(ForeignSettings& from) {
  Words added = from.words("tokens");
  ForeignSettings special = from.mapping("special_tokens");
  std::ranges::copy(special.words("additional_special_tokens"), std::back_inserter(added));
  if (!added.empty()) from.draft().set("model.add_tokens", added);
  for (const char* key : {"bos_token", "eos_token", "unk_token"}) {
    const std::optional<std::string> token = special.text(key);
    if (token)
      special.note(key, fmt::format("the tokenizer's own is kept. That matters only if it is not {}.", *token));
  }
  special.finish("pad_token");
  if (from.has("eot_tokens")) {
    from.note("eot_tokens", "pptrain always trains the special token that ends an answer in the chat template.");
    from.take("eot_tokens");
  }
  if (from.peek("peft_trainable_token_indices").is_array()) {
    from.draft().set("lora.train_tokens", from.take("peft_trainable_token_indices"));
  }
  for (const char* key : {"lora_modules_to_save", "peft_trainable_token_indices", "unfrozen_parameters"}) {
    from.note_unless(key, nullptr, whole_weights_difference);
  }
}

void carry_axolotl_targets(ForeignSettings& from) {
  ForeignTargets targets{"lora_target_modules", from.flag("lora_target_linear")};
  if (from.peek("lora_target_modules").is_string()) {
    targets.pattern = from.text("lora_target_modules").value();
  } else {
    targets.names = from.words("lora_target_modules");
  }
  if (targets.pattern == "all-linear") targets = {targets.key, true};
  if (targets.all_linear && targets.names.empty()) targets.key = "lora_target_linear";

  const Words parameters = from.words("lora_target_parameters");
  const auto of_experts = std::ranges::count_if(
      parameters, [](const std::string& name) { return is_among(name, "*experts.gate_up_proj *experts.down_proj"); });
  targets.experts = of_experts > 0;
  if (of_experts != std::ssize(parameters) || of_experts == 1) {
    from.note("lora_target_parameters",
              "pptrain adapts both matmuls of the routed experts or neither, and no other parameters.");
  }
  if (!targets.all_linear && targets.names.empty() && targets.pattern.empty() && !targets.experts) {
    return from.note(targets.key, "PEFT's default for the model is not followed, so all linear layers are adapted.");
  }
  carry_targets(targets, from.draft());
}

void carry_axolotl_layers(ForeignSettings& from) {
  const Json list = from.take("peft_layers_to_transform");
  if (list.is_null()) return;
  if (!std::ranges::all_of(list, &Json::is_number_integer))
    refuse("peft_layers_to_transform must be a list of numbers");
  const std::set<int64_t> layers(list.begin(), list.end());
  from.draft().set("lora.first_layer", *layers.begin());
  from.draft().set("lora.last_layer", *layers.rbegin());
  if (std::ranges::adjacent_find(layers, [](int64_t one, int64_t next) { return one + 1 != next; }) != layers.end()) {
    from.note("peft_layers_to_transform", "pptrain also adapts the layers between these.");
  }
}

void carry_axolotl_adapter(ForeignSettings& from) {
  if (const auto start = from.text("lora_model_dir")) {
    return carry_starting_adapter(from, *start, "lora_r lora_alpha lora_target_* peft_use_* peft_layers_to_transform");
  }
  from.carry("lora_r", "lora.rank");
  from.carry("lora_alpha", "lora.alpha");
  from.carry("lora_dropout", "lora.dropout");
  if (from.flag("peft_use_rslora")) from.draft().set("lora.rslora", true);
  if (from.flag("peft_use_dora")) from.draft().set("lora.dora", true);
  carry_axolotl_targets(from);
  carry_axolotl_layers(from);
}

void carry_axolotl_batch(ForeignSettings& from, int gpus, bool pairs) {
  const int64_t length = from.count("sequence_len").value_or(512);
  from.draft().set("train.max_length", length);
  const int64_t micro_batch = from.count("micro_batch_size").value_or(1);
  const int64_t per_gpu =
      from.count("batch_size").value_or(micro_batch * from.count("gradient_accumulation_steps").value_or(1));
  // The GPUs of one such group share their batch.
  for (const char* key : {"context_parallel_size", "sequence_parallel_degree", "tensor_parallel_size"}) {
    from.note_unless(key, 1, "count each group of so many GPUs as one in --gpus.");
  }
  const bool packs = from.flag("sample_packing") && !pairs;
  carry_batch(from, "micro_batch_size", per_gpu, gpus, packs ? std::optional(length) : std::nullopt);
}

void carry_axolotl_dpo(ForeignSettings& from) {
  ForeignSettings trl = from.mapping("trl");
  for (const char* key : {"dpo_beta", "rl_beta"}) from.carry(key, "train.dpo_beta");
  trl.carry("beta", "train.dpo_beta");
  trl.finish("");
  if (from.draft().has("lora.init_from")) {
    from.note(
        "lora_model_dir",
        R"(DPO's reference includes this adapter. train.dpo_reference = "base" leaves it out, as some versions of TRL do.)");
  }
}

void check_axolotl_plugins(ForeignSettings& from) {
  for (const std::string& plugin : from.words("plugins")) {
    if (is_among(plugin,
                 "*.CutCrossEntropyPlugin *.LigerPlugin *.KernelsPlugin *.SwanLabPlugin *.ExpertParallelPlugin")) {
      from.draft().leave_out(plugin.substr(plugin.rfind('.') + 1));
    } else {
      from.note("plugins", fmt::format("pptrain does without {}.", plugin));
    }
  }
}

}  // namespace

void import_axolotl(ForeignSettings& from, int gpus) {
  const std::string adapter = from.text("adapter").value_or("");
  if (!is_among(adapter, "lora qlora")) {
    refuse(
        "adapter is not lora or qlora, and pptrain trains only those. Add `adapter: qlora` and a learning rate that "
        "suits it");
  }
  const std::string objective = from.text("rl").value_or("sft");
  if (!is_among(objective, "sft dpo")) refuse_objective("rl: " + objective);
  for (const char* key : {"reward_model", "process_reward_model"}) {
    if (from.flag(key)) refuse_objective(key);
  }

  carry_model_path(from, "base_model", "revision_of_model");
  const bool in_8_bits = from.flag("load_in_8bit");
  const bool in_4_bits = from.flag("load_in_4bit") || adapter == "qlora";
  carry_bits(from, "load_in_8bit", in_4_bits ? 4 : in_8_bits ? 8 : 0);
  from.note_unless("quantize_moe_experts", in_4_bits || in_8_bits,
                   "pptrain stores experts as it does the other weights.");
  from.note_unless("bnb_config_kwargs", nullptr, nf4_difference);
  from.note_unless("processor_type", nullptr, text_only_difference);
  carry_axolotl_tokens(from);
  carry_axolotl_adapter(from);
  import_axolotl_data(from, objective == "dpo");

  carry_duration(from, "num_epochs", 1);
  carry_axolotl_batch(from, gpus, objective == "dpo");
  if (!from.flag("shuffle_merged_datasets", true)) {
    from.note("shuffle_merged_datasets", "each epoch is shuffled. train.shuffle = false keeps the order of the files.");
  }
  if (objective == "dpo") carry_axolotl_dpo(from);
  from.carry("learning_rate", "optimizer.learning_rate");
  carry_schedule(from, "lr_scheduler", "cosine", 0.03);
  carry_optimizer(from, "optimizer");
  carry_saving(from);
  check_axolotl_plugins(from);
  from.finish(fmt::format("{}{}", harmless_training_arguments, harmless_in_axolotl), off_by_default_in_axolotl);
}

}  // namespace pptrain
