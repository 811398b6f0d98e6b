#include "foreign_keys.hpp"

#include <array>

#include "pptrain/base/globs.hpp"

namespace pptrain {
namespace {

/// Globs for the keys of Axolotl, LLaMA-Factory, TRL, Unsloth, PEFT and others, and our answer.
constexpr auto foreign_keys = std::to_array<std::pair<const char*, const char*>>({
    {"*batch_size* gradient_accumulation*",
     "Set train.examples_per_step or train.tokens_per_step: that is the whole job's batch, whatever the GPU count, "
     "and pptrain splits it into micro-batches by itself"},
    {"base_model model_name model_name_or_path model_id", "Use model.path"},
    {"load_in_4bit bnb_4bit_*", R"(Remove it: model.quantization is "nf4" by default)"},
    {"load_in_8bit quantization_bit", R"(Use model.quantization, which is "nf4", "int8" or "none")"},
    {"bf16 fp16 tf32 dtype torch_dtype", "Remove it: model.precision follows the GPU"},
    {"tokens additional_special_tokens add_special_tokens", "Use model.add_tokens"},
    {"pad_token pad_to_sequence_len", "Remove it: there is no padding"},
    {"adapter finetuning_type", "Remove it: pptrain always trains a LoRA adapter"},
    {"r lora_r lora_rank", "Use lora.rank"},
    {"lora_alpha", "Use lora.alpha"},
    {"lora_dropout", "Use lora.dropout"},
    {"target_modules lora_target*", "Use lora.targets"},
    {"*use_rslora", "Use lora.rslora"},
    {"*use_dora", "Use lora.dora"},
    {"*layers_to_transform", "Use lora.first_layer and lora.last_layer"},
    {"*modules_to_save additional_target *trainable_token_indices",
     "Use lora.train_tokens, which trains single rows of the embedding and the head"},
    {"lora_model_dir adapter_name_or_path", "Use lora.init_from"},
    {"dataset datasets dataset_name dataset_path data_files", "Use path under [[data]], once for each set"},
    {"eval_dataset test_datasets", "Use path under [[eval_data]]"},
    {"dataset_config config_name", "Use data.subset"},
    {"max_samples", R"(Use a slice, as in data.split = "train[:1000]")"},
    {"val_set_size val_size test_size", "Use data.eval_fraction"},
    {"template", "Use data.chat_template. By default, the model's own is used"},
    {"chat_template_kwargs enable_thinking", "Use data.template_arguments"},
    {"dataset_text_field field_messages", R"(Use data.columns, as in columns.text = "NAME")"},
    {"train_on_inputs train_on_prompt assistant_only_loss completion_only_loss mask_history roles_to_train",
     "Use data.train_on. By default, only the answers are trained"},
    {"rl stage", "Remove it: preference pairs are trained with DPO, and other records by supervised fine-tuning"},
    {"beta rl_beta pref_beta", "Use train.dpo_beta"},
    {"max_steps", "Use train.steps"},
    {"num_epochs num_train_epochs", "Use train.epochs"},
    {"sequence_len cutoff_len max_seq_length max_seq_len", "Use train.max_length"},
    {"random_state data_seed", "Use train.seed"},
    {"eval_steps evals_per_epoch eval_strategy", "Use train.eval_every"},
    {"packing sample_packing neat_packing padding_free group_by_length",
     "Remove it: examples are always packed, and never see each other"},
    {"optim optimizer", "Remove it: the optimizer is AdamW, with its keys under [optimizer]"},
    {"lr", "Use optimizer.learning_rate"},
    {"lr_scheduler lr_scheduler_type", "Use optimizer.schedule"},
    {"adam_beta?", "Use optimizer.betas"},
    {"adam_epsilon eps", "Use optimizer.epsilon"},
    {"max_grad_norm", "Use optimizer.clip_norm"},
    {"loraplus_lr_ratio", "Use optimizer.loraplus_ratio"},
    {"save_steps saves_per_epoch save_strategy", "Use checkpoint.every_steps"},
    {"save_total_limit", "Use checkpoint.keep"},
    {"resume_from_checkpoint", "Remove it: the same command always continues its run"},
    {"logging_steps report_to wandb_*",
     "Remove it: every step is written to metrics.jsonl and to TensorBoard's event files"},
    {"*gradient_checkpointing", "Remove it: the planner recomputes as much as it must (hardware.recompute)"},
    {"flash_attention flash_attn attn_implementation", "Remove it: pptrain has its own fused attention"},
    {"deepspeed fsdp fsdp_config device_map",
     "Remove it: the planner splits the model over the ranks (hardware.stages)"},
});

}  // namespace

std::optional<std::string> our_way_for(const std::string& key) {
  // The first part too, for a whole table such as [[datasets]].
  std::string table = key.substr(0, key.find('.'));
  if (table == "optimizer") table.clear();
  for (const std::string& part : {key.substr(key.rfind('.') + 1), table}) {
    for (const auto& [globs, answer] : foreign_keys) {
      if (is_among(part, globs)) return answer;
    }
  }
  return std::nullopt;
}

}  // namespace pptrain
