#include "keys.hpp"

#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

constexpr int64_t most_tokens = 1 << 22;

template <class T>
using Auto = std::optional<T>;

void read_targets(Config& config, const Value& value) {
  config.lora.targets.reset();
  if (value.is("all")) return;
  config.lora.targets.emplace();
  if (value.is("dense")) return config.lora.targets->push_back("dense");
  if (value.list().empty()) value.reject(R"("all", "dense", or a list such as ["q_proj", "v_proj"])");
  for (const Value& item : value.list()) config.lora.targets->push_back(item.text());
}

void read_train_tokens(Config& config, const Value& value) {
  config.lora.train_tokens.reset();
  if (value.is("auto")) return;
  std::vector<TokenName>& names = config.lora.train_tokens.emplace();
  if (value.is("none")) return;
  if (value.kind != Value::Kind::list)
    value.reject(R"("auto", "none", or a list of tokens or ids such as ["<|end|>", 7])");
  for (const Value& item : value.items) {
    const bool is_text = item.kind == Value::Kind::text;
    names.push_back(is_text ? TokenName{{}, item.text()} : TokenName{item.integer(0, 1 << 22), {}});
  }
}

void read_add_tokens(Config& config, const Value& value) {
  for (const Value& item : value.list()) {
    if (item.kind != Value::Kind::text) item.reject(R"(a list of tokens in quotes, such as ["<|end|>"])");
    config.model.add_tokens.push_back(item.text());
  }
}

/// A command may hold a secret, so its refusal does not repeat it.
std::string read_command(const Value& value) {
  const bool bare = value.origin == "--set" && value.kind != Value::Kind::list;
  if ((value.kind == Value::Kind::text || bare) && !value.spelling.empty()) return value.spelling;
  refuse("{}: {} must be one line for `sh`, in quotes, and not a list of words", value.origin, value.key);
}

void read_betas(Config& config, const Value& value) {
  if (value.items.size() != 2) value.reject("two numbers, such as [0.9, 0.999]");
  config.optimizer.betas = {value.items[0].fraction(), value.items[1].fraction()};
}

void read_memory_limits(Config& config, const Value& value) {
  if (value.is("auto")) return;
  for (const Value& item : value.list()) config.hardware.memory_limits.push_back(item.bytes());
}

}  // namespace

std::span<const Key<Config>> config_keys() {
  static const std::vector<Key<Config>> keys{
      {"output_dir", "", "Required. The folder for the adapter, the metrics and the checkpoints.",
       [](Config& c, const Value& v) { c.output_dir = v.path(); }},

      {"model.path", "", "Required. A Hugging Face checkpoint: a folder, a Hub id, or `ID@COMMIT`.",
       [](Config& c, const Value& v) { c.model.path = v.path(); }},
      {"model.quantization", R"("nf4")", "How the layers' linear weights are stored: `nf4`, `int8` or `none`.",
       [](Config& c, const Value& v) {
         c.model.quantization = v.choice<Quantization>(
             {{"nf4", Quantization::nf4}, {"int8", Quantization::int8}, {"none", Quantization::none}});
       }},
      {"model.precision", R"("auto")",
       "The type of the activations: `bf16` or `fp16` on a GPU, `fp32` on the CPU. `auto` takes `fp16` only if a card "
       "lacks `bf16`.",
       [](Config& c, const Value& v) {
         c.model.precision =
             v.choice<Auto<DType>>({{"auto", {}}, {"bf16", DType::bf16}, {"fp16", DType::f16}, {"fp32", DType::f32}});
       }},
      {"model.matmul", R"("auto")",
       "The arithmetic of the frozen weights' matmuls: `exact` in `model.precision`, [`int8`](int8.md), or `auto` for "
       "the faster.",
       [](Config& c, const Value& v) {
         c.model.int8_matmul = v.choice<Auto<bool>>({{"auto", {}}, {"exact", false}, {"int8", true}});
       }},
      {"model.add_tokens", "[]", "Special tokens to [add to the tokenizer](tokens.md#adding-tokens).", read_add_tokens},

      {"lora.rank", "16", "The adapter's rank.", [](Config& c, const Value& v) { c.lora.rank = v.integer(1, 1024); }},
      {"lora.alpha", "32", "The adapter's output is scaled by alpha / rank.",
       [](Config& c, const Value& v) { c.lora.alpha = v.positive(); }},
      {"lora.dropout", "0.0", "The share of each adapter's input that is dropped in training.",
       [](Config& c, const Value& v) { c.lora.dropout = v.fraction(); }},
      {"lora.targets", R"("all")",
       "The linear layers to adapt: `all`, `dense` for all but the routed experts, or a list such as "
       R"(`["q_proj", "v_proj", "experts"]`.)",
       read_targets},
      {"lora.first_layer", "0", "The first decoder layer to adapt, from 0. Those before it need no backward pass.",
       [](Config& c, const Value& v) { c.lora.first_layer = v.integer(0); }},
      {"lora.last_layer", "-1", "The last decoder layer to adapt; -1 for the model's last.",
       [](Config& c, const Value& v) { c.lora.last_layer = v.integer(-1); }},
      {"lora.rslora", "false", "Scales by alpha / sqrt(rank) instead.",
       [](Config& c, const Value& v) { c.lora.rslora = v.boolean(); }},
      {"lora.dora", "false",
       "DoRA: also trains the length of each row of weights. It cannot have dropout or an offloaded optimizer.",
       [](Config& c, const Value& v) { c.lora.dora = v.boolean(); }},
      {"lora.init_from", "",
       "A PEFT adapter to start from. Rank, alpha, targets, layers and variant then default to its own.",
       [](Config& c, const Value& v) { c.lora.init_from = v.path(); }},
      {"lora.train_tokens", R"("auto")",
       "The [tokens](tokens.md) whose rows in the embedding and the head are trained: a list of tokens or ids, `none`, "
       "or `auto` for new ones and those that the data needs and the model has never trained.",
       read_train_tokens},

      {"train.epochs", R"("auto")",
       "Passes over the data; may be a fraction. [`auto`](tuning.md#the-automatic-values) repeats a small set.",
       [](Config& c, const Value& v) {
         if (v.is("auto")) return;
         c.train.epochs = v.positive();
         if (c.train.epochs > 1e5) v.reject("at most 100000");
       }},
      {"train.steps", "", "Steps to run, in place of `epochs`.",
       [](Config& c, const Value& v) { c.train.steps = v.integer(1); }},
      {"train.max_length", "2048", "The most tokens in one example. Longer ones are cut and counted.",
       [](Config& c, const Value& v) { c.train.max_length = v.integer(2, most_tokens); }},
      {"train.long_examples", R"("auto")",
       "`auto` refuses a job whose cuts would lose over 5% of the targets; `cut` accepts that.",
       [](Config& c, const Value& v) {
         c.train.cut_freely = v.choice<bool>({{"auto", false}, {"cut", true}});
       }},
      {"train.tokens_per_step", R"("auto")",
       "The whole job's batch. [`auto`](tuning.md#the-automatic-values) grows with the data.",
       [](Config& c, const Value& v) { c.train.tokens_per_step = v.integer_or_auto(1); }},
      {"train.examples_per_step", "", "The batch in examples, in place of `tokens_per_step`.",
       [](Config& c, const Value& v) { c.train.examples_per_step = v.integer(1); }},
      {"train.shuffle", "true", "A new order each epoch. With `false`, steps take the examples in file order.",
       [](Config& c, const Value& v) { c.train.shuffle = v.boolean(); }},
      {"train.seed", "0", "Decides the order, the held-out examples, the initial weights and dropout.",
       [](Config& c, const Value& v) { c.train.seed = v.integer(0, INT64_MAX); }},
      {"train.eval_every", R"("auto")",
       "Steps between evaluations. `auto` gives at most ten evaluations, which cover at most a fifth as many tokens as "
       "the run trains. "
       "There is always one before the first step and one after the last.",
       [](Config& c, const Value& v) { c.train.eval_every = v.integer_or_auto(1); }},

      {"train.dpo_beta", "0.1",
       "For [preference pairs](data.md#preference-pairs): the larger, the closer the model stays to where it started.",
       [](Config& c, const Value& v) { c.train.dpo_beta = v.positive(); }},
      {"train.dpo_reference", R"("start")",
       "What DPO compares with: `start` for the model with `lora.init_from`, if that is set, or `base` for the model "
       "without any adapter.",
       [](Config& c, const Value& v) {
         c.train.dpo_against_base = v.choice<bool>({{"start", false}, {"base", true}});
       }},

      {"optimizer.learning_rate", R"("auto")",
       "AdamW's peak rate. [`auto`](tuning.md#the-automatic-values) follows the objective and the model's width.",
       [](Config& c, const Value& v) {
         if (!v.is("auto")) c.optimizer.learning_rate = v.not_negative();
       }},
      {"optimizer.loraplus_ratio", "1.0", "LoRA+: the B matrices, and DoRA's magnitudes, learn this many times faster.",
       [](Config& c, const Value& v) { c.optimizer.loraplus_ratio = v.positive(); }},
      {"optimizer.schedule", R"("cosine")", "The rate after warm-up: `cosine` or `linear` toward 0, or `constant`.",
       [](Config& c, const Value& v) {
         c.optimizer.schedule = v.choice<RateSchedule>({{"cosine", RateSchedule::cosine},
                                                        {"linear", RateSchedule::linear},
                                                        {"constant", RateSchedule::constant}});
       }},
      {"optimizer.warmup_steps", R"("auto")",
       "Warm-up step n runs at n / warmup_steps of the peak rate. `auto` is 5% of the steps, at most 100.",
       [](Config& c, const Value& v) { c.optimizer.warmup_steps = v.integer_or_auto(0); }},
      {"optimizer.warmup_ratio", "", "The warm-up as a share of the steps, rounded up, in place of `warmup_steps`.",
       [](Config& c, const Value& v) { c.optimizer.warmup_ratio = v.fraction(); }},
      {"optimizer.betas", "[0.9, 0.999]", "AdamW's decay rates.", read_betas},
      {"optimizer.epsilon", "1e-8", "Added to AdamW's denominator.",
       [](Config& c, const Value& v) { c.optimizer.epsilon = v.positive(); }},
      {"optimizer.weight_decay", "0.0", "AdamW's decoupled decay.",
       [](Config& c, const Value& v) { c.optimizer.weight_decay = v.not_negative(); }},
      {"optimizer.clip_norm", "1.0", "The largest gradient norm, over all stages together. 0 turns clipping off.",
       [](Config& c, const Value& v) { c.optimizer.clip_norm = v.not_negative(); }},

      {"checkpoint.every_minutes", "15", "Minutes between [checkpoints](checkpoints.md).",
       [](Config& c, const Value& v) { c.checkpoint.every_minutes = v.positive(); }},
      {"checkpoint.every_steps", "", "Also saves at each multiple of this step.",
       [](Config& c, const Value& v) { c.checkpoint.every_steps = v.integer(1); }},
      {"checkpoint.keep", "2", "How many of the newest checkpoints stay.",
       [](Config& c, const Value& v) { c.checkpoint.keep = v.integer(1); }},
      {"checkpoint.copy_command", "",
       "A shell command that copies each finished checkpoint off the machine. It needs `fetch_command`.",
       [](Config& c, const Value& v) { c.checkpoint.copy_command = read_command(v); }},
      {"checkpoint.fetch_command", "", "A shell command that brings the checkpoints back at start-up.",
       [](Config& c, const Value& v) { c.checkpoint.fetch_command = read_command(v); }},
      {"checkpoint.command_minutes", "60", "Either command counts as failed after this long.",
       [](Config& c, const Value& v) { c.checkpoint.command_minutes = v.positive(); }},

      {"hardware.device", R"("cuda")",
       "`cuda`, `cpu` or `auto`, which takes the CPU only on a machine that has no NVIDIA GPU at all.",
       [](Config& c, const Value& v) {
         c.hardware.device =
             v.choice<Auto<DeviceKind>>({{"cuda", DeviceKind::cuda}, {"cpu", DeviceKind::cpu}, {"auto", {}}});
       }},
      {"hardware.stages", R"("auto")", "Pipeline stages. The ranks form ranks / stages data-parallel replicas.",
       [](Config& c, const Value& v) { c.hardware.stages = v.integer_or_auto(1); }},
      {"hardware.chunks", R"("auto")",
       "Ranges of layers on each stage. With more than 1, the schedule is interleaved 1F1B.",
       [](Config& c, const Value& v) { c.hardware.chunks = v.integer_or_auto(1, 64); }},
      {"hardware.micro_batch_tokens", R"("auto")", "The most tokens in a micro-batch; at least the longest example.",
       [](Config& c, const Value& v) { c.hardware.micro_batch_tokens = v.integer_or_auto(2, most_tokens); }},
      {"hardware.recompute", R"("auto")",
       "Which layers run again to save memory: `none`, `all`, or `auto` for as few as memory allows. `cheap` means "
       "`none`, since no layer saves the results of its norms and its gate.",
       [](Config& c, const Value& v) {
         c.hardware.recompute = v.choice<Auto<RecomputePolicy>>({{"auto", {}},
                                                                 {"none", RecomputePolicy::keep},
                                                                 {"cheap", RecomputePolicy::keep},
                                                                 {"all", RecomputePolicy::recompute}});
       }},
      {"hardware.offload_inputs", R"("auto")", "Whether recomputed layers' inputs wait in pinned host memory.",
       [](Config& c, const Value& v) { c.hardware.offload_inputs = v.boolean_or_auto(); }},
      {"hardware.offload_optimizer", R"("auto")",
       "Whether AdamW's state and the master weights stay in pinned host memory.",
       [](Config& c, const Value& v) { c.hardware.offload_optimizer = v.boolean_or_auto(); }},
      {"hardware.offload_weights", R"("auto")",
       "Whether layers' frozen weights are streamed from pinned host memory: all, none, or as few as must be.",
       [](Config& c, const Value& v) { c.hardware.offload_weights = v.boolean_or_auto(); }},
      {"hardware.host_link_rate", R"("20GB")",
       "What the planner assumes that a card's link to the host carries in a second. `pptrain doctor` measures it.",
       [](Config& c, const Value& v) { c.hardware.host_link_rate = v.bytes(); }},
      {"hardware.expansion_size", R"("auto")",
       R"(Scratch memory for a slice of dequantized weights, such as `"32MiB"`.)",
       [](Config& c, const Value& v) {
         if (!v.is("auto")) c.hardware.dequantized_bytes = v.bytes();
       }},
      {"hardware.mlp_tokens", R"("auto")",
       "How many tokens pass the MLP at a time. Slicing needs every layer recomputed.",
       [](Config& c, const Value& v) { c.hardware.mlp_tokens = v.integer_or_auto(1, most_tokens); }},
      {"hardware.memory_limit", R"("auto")",
       R"(Device memory for a rank: `auto` for what is free, a size such as `"12GiB"`, or a list by rank.)",
       read_memory_limits},
      {"hardware.timeout_seconds", "300",
       "The job ends when a rank is silent, or no rank makes progress, for this long.",
       [](Config& c, const Value& v) { c.hardware.timeout_seconds = v.positive(); }},
      {"hardware.transport", R"("auto")",
       "What carries tensors between GPUs: `auto` for NCCL unless it fails its probe, or `mpi` through host memory.",
       [](Config& c, const Value& v) {
         c.hardware.use_nccl = v.choice<bool>({{"auto", true}, {"mpi", false}});
       }},
      {"hardware.pcie_peer_to_peer", "false",
       "Lets GPUs without NVLink copy to each other directly. With the IOMMU on, that can hang or corrupt data.",
       [](Config& c, const Value& v) { c.hardware.pcie_peer_to_peer = v.boolean(); }},
      {"hardware.share_gpu", "false", "Lets several ranks of one host use the same GPU, for tests.",
       [](Config& c, const Value& v) { c.hardware.share_gpu = v.boolean(); }},
  };
  return keys;
}

std::string config_reference() {
  std::string table = "| Key | Default | Meaning |\n|---|---|---|\n";
  const auto add_rows = [&](const auto& keys, std::string_view prefix) {
    for (const auto& key : keys) {
      table += fmt::format("| `{0}{1}` | {2}{3}{2} | {4} |\n", prefix, key.name, key.fallback.empty() ? "" : "`",
                           key.fallback, key.help);
    }
  };
  add_rows(config_keys(), "");
  add_rows(source_keys(), "data.");
  return table;
}

}  // namespace pptrain
