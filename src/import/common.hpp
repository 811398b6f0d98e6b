#pragma once

// What both trainers take from transformers and PEFT, and so have in common.

#include "foreign_settings.hpp"

namespace pptrain {

/// Keys of transformers' TrainingArguments that never change the adapter, as globs.
inline constexpr std::string_view harmless_training_arguments =
    "bf16 fp16 tf32 logging_* log_level report_to run_name dataloader_num_workers dataloader_pin_memory "
    "dataloader_prefetch_factor dataloader_persistent_workers ddp ddp_* fsdp fsdp_* deepspeed local_rank "
    "torch_compile* "
    "gradient_checkpointing* eval_strategy evaluation_strategy eval_on_start save_strategy save_only_model "
    "save_safetensors remove_unused_columns include_*tokens* low_cpu_mem_usage trust_remote_code use_swanlab swanlab_* "
    "trackio_* ray_* use_ray resources_per_worker debug device_map";

inline constexpr std::string_view nf4_difference =
    "pptrain's 4 bits are bitsandbytes' NF4 without double quantization.";
inline constexpr std::string_view whole_weights_difference =
    "of the model's own weights, pptrain trains only the rows of lora.train_tokens, by default those of new tokens.";
inline constexpr std::string_view text_only_difference =
    "pptrain trains only on text, and refuses records with images, audio or video.";

[[noreturn]] void refuse_objective(const std::string& setting);
void carry_model_path(ForeignSettings& from, const std::string& key, const std::string& revision_key);
/// 4, 8, or else the weights are not quantized.
void carry_bits(ForeignSettings& from, const std::string& key, int64_t bits);
/// The adapter has its own form, so the keys that fit the globs `overruled` mean nothing.
void carry_starting_adapter(ForeignSettings& from, const std::string& folder, std::string_view overruled);
/// `per_gpu` counts examples, or sequences of `packed_length` if that is set.
void carry_batch(ForeignSettings& from, const std::string& key, int64_t per_gpu, int gpus,
                 std::optional<int64_t> packed_length);
void carry_duration(ForeignSettings& from, const std::string& epochs_key, double default_epochs);
void carry_optimizer(ForeignSettings& from, const std::string& key);
void carry_schedule(ForeignSettings& from, const std::string& key, const std::string& default_schedule,
                    double default_warmup_ratio);
void carry_saving(ForeignSettings& from);
/// The share to hold out, as data.eval_fraction; 0 for none.
double held_out_share(ForeignSettings& from, const std::string& key);
/// Sets a source's chat template, or notes that the model's own takes the place of the one with that name.
void carry_template(ForeignSettings& from, const std::string& key, const std::string& name, DraftTable& source);
/// Where `theirs` is another name than `ours`.
void carry_column(const std::string& ours, const std::optional<std::string>& theirs, DraftTable& source);
/// Notes the name of a turn's `role` or `content` field, or of a role, unless pptrain takes it for the same.
void check_turn_name(ForeignSettings& from, const std::string& key, const std::string& meaning,
                     const std::string& name);

}  // namespace pptrain
