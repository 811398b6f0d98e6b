#include "common.hpp"

#include "pptrain/hub/hub_id.hpp"

namespace pptrain {

void refuse_objective(const std::string& setting) {
  refuse("{:.60} is an objective that pptrain lacks. It has supervised fine-tuning and DPO", setting);
}

void carry_model_path(ForeignSettings& from, const std::string& key, const std::string& revision_key) {
  const std::string path = from.text(key).value_or("");
  if (path.empty()) refuse("{} is empty. Name the model there", key);
  const std::string revision = from.text(revision_key).value_or("main");
  from.draft().set("model.path", is_full_commit(revision) ? path + "@" + revision : path);
  if (revision == "main" || is_full_commit(revision)) return;
  from.note(revision_key, "the branch main is taken. For another commit, add @ and its full hash to model.path.");
}

void carry_bits(ForeignSettings& from, const std::string& key, int64_t bits) {
  from.draft().set("model.quantization", bits == 0 ? "none" : bits > 4 ? "int8" : "nf4");
  if (bits == 8) from.note(key, "pptrain's int8 has blocks of 64 weights, and is not bitsandbytes' LLM.int8.");
  if (bits != 0 && bits != 4 && bits != 8) from.note(key, "pptrain stores weights in 4 or 8 bits.");
}

void carry_starting_adapter(ForeignSettings& from, const std::string& folder, std::string_view overruled) {
  from.draft().set("lora.init_from", folder);
  from.carry("lora_dropout", "lora.dropout");
  for (const std::string& key : from.keys()) {
    if (!is_among(key, overruled)) continue;
    from.take(key);
    from.note(key, "that of the adapter in lora.init_from holds.");
  }
}

void carry_batch(ForeignSettings& from, const std::string& key, int64_t per_gpu, int gpus,
                 std::optional<int64_t> packed_length) {
  const char* ours = packed_length ? "train.tokens_per_step" : "train.examples_per_step";
  const double batch = static_cast<double>(per_gpu) * gpus * static_cast<double>(packed_length.value_or(1));
  if (per_gpu < 1 || batch > INT32_MAX)
    refuse("{} and gradient_accumulation_steps must make a batch from 1 to 2^31", key);
  from.draft().set(ours, static_cast<int64_t>(batch));
  if (gpus > 1) return;
  from.note(key, fmt::format("{} is the batch that one GPU had. If the job ran on N, import it with --gpus N.", ours));
}

void carry_duration(ForeignSettings& from, const std::string& epochs_key, double default_epochs) {
  if (const int64_t steps = from.count("max_steps").value_or(0); steps > 0) {
    from.take(epochs_key);
    from.draft().set("train.steps", steps);
  } else {
    from.carry(epochs_key, "train.epochs", default_epochs);
  }
  from.carry("seed", "train.seed", 42);
}

void carry_optimizer(ForeignSettings& from, const std::string& key) {
  const std::string name = from.text(key).value_or("adamw_torch");
  if (!is_among(name, "adamw_torch adamw_torch_fused adamw_hf adamw_apex_fused paged_adamw_32bit")) {
    from.note(key, fmt::format("pptrain uses AdamW with its state in fp32, in place of {}.", name));
  }
  if (from.has("adam_beta1") || from.has("adam_beta2")) {
    const double first = from.number("adam_beta1").value_or(0.9);
    from.draft().set("optimizer.betas", {first, from.number("adam_beta2").value_or(0.999)});
  }
  from.carry("adam_epsilon", "optimizer.epsilon");
  from.carry("weight_decay", "optimizer.weight_decay");
  from.carry("max_grad_norm", "optimizer.clip_norm");
  from.carry("loraplus_lr_ratio", "optimizer.loraplus_ratio");
}

void carry_schedule(ForeignSettings& from, const std::string& key, const std::string& default_schedule,
                    double default_warmup_ratio) {
  const std::string name = from.text(key).value_or(default_schedule);
  const bool is_known = is_among(name, "cosine linear constant constant_with_warmup");
  if (!is_known) from.note(key, fmt::format("a cosine decay to 0 takes the place of {}.", name));
  from.draft().set("optimizer.schedule", is_known ? name.substr(0, name.find('_')) : "cosine");

  const std::optional<double> steps = from.number("warmup_steps");
  const double ratio = from.number("warmup_ratio").value_or(steps ? 0 : default_warmup_ratio);
  const double warmup = steps.value_or(0) != 0 ? *steps : ratio;
  // transformers' constant schedule ignores the warm-up, and it takes steps below 1 for a share.
  if (name == "constant") return from.draft().set("optimizer.warmup_steps", 0);
  if (warmup > 0 && warmup < 1) return from.draft().set("optimizer.warmup_ratio", warmup);
  if (steps.value_or(0) == 0 && ratio != 0) refuse("warmup_ratio must be from 0 to below 1");
  from.draft().set("optimizer.warmup_steps", std::llround(warmup));
}

void carry_saving(ForeignSettings& from) {
  for (const auto& [key, ours] : {std::pair("eval_steps", "train.eval_every"),
                                  {"save_steps", "checkpoint.every_steps"},
                                  {"save_total_limit", "checkpoint.keep"}}) {
    const std::optional<double> value = from.number(key);
    if (value >= 1) from.draft().set(ours, std::llround(*value));
    if (value && *value < 1) from.draft().leave_out(key);
  }
  from.draft().set("output_dir", from.text("output_dir").value_or("runs/imported"));
  from.note_unless("resume_from_checkpoint", false,
                   "another trainer's checkpoint cannot be resumed. lora.init_from starts from its adapter.");
}

double held_out_share(ForeignSettings& from, const std::string& key) {
  const double size = from.number(key).value_or(0);
  if (size < 1) return size;
  from.note(key, "nothing is held out, since data.eval_fraction is a share and not a number of examples.");
  return 0;
}

void carry_template(ForeignSettings& from, const std::string& key, const std::string& name, DraftTable& source) {
  if (name == "chatml") {
    source["chat_template"] = name;
  } else {
    from.note(
        key,
        fmt::format(
            R"(the model's own chat template takes the place of {}. `pptrain data` shows what it writes. For a model that has none, set data.chat_template to a Jinja file or "chatml".)",
            name));
  }
}

void carry_column(const std::string& ours, const std::optional<std::string>& theirs, DraftTable& source) {
  if (theirs && *theirs != ours) source["columns." + ours] = *theirs;
}

void check_turn_name(ForeignSettings& from, const std::string& key, const std::string& meaning,
                     const std::string& name) {
  static const std::map<std::string, std::string_view> usual{{"role", "role from"},
                                                             {"content", "content value text"},
                                                             {"system", "system"},
                                                             {"user", "user human"},
                                                             {"assistant", "assistant gpt model bot"},
                                                             {"tool", "tool observation"},
                                                             {"function_call", "function_call tool_call"}};
  if (name == meaning || (usual.contains(meaning) && is_among(name, usual.at(meaning)))) return;
  from.note(key,
            fmt::format("pptrain cannot be told to take {} for {} in a turn. Rename it in the data.", name, meaning));
}

}  // namespace pptrain
