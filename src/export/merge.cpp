#include <future>

#include "merged_shards.hpp"
#include "pptrain/architecture/base_model.hpp"
#include "pptrain/base/json.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/export/export.hpp"
#include "pptrain/runtime/device.hpp"
#include "pptrain/text/tokenizer_files.hpp"
#include "staged_output.hpp"

namespace pptrain {
namespace {

/// Files in the adapter's folder take precedence over the model's.
FileTexts text_files(ModelFiles& model, const fs::path& adapter) {
  AdaptedFiles files(model, adapter);
  for (const char* name : tokenizer_file_names) files.find(name);
  std::optional<Tokenizer> tokenizer;
  try {
    tokenizer.emplace(files);
  } catch (const Refusal&) {  // then the run had records of ids, and the files are passed on as they are
  }
  FileTexts texts = tokenizer ? portable_tokenizer_files(files) : stored_tokenizer_files(files);
  for (const char* name : companion_file_names) {
    if (const auto source = files.find(name)) texts[name] = read_file(*source);
  }
  if (!tokenizer) return texts;
  try {
    texts[generation_config_file] =
        generation_config_text(files, stop_tokens(files, *tokenizer, tokenizer->settings().templates));
  } catch (const Refusal&) {  // the template cannot run here, which matters only if the run left no stop tokens
    if (!fs::exists(adapter / generation_config_file)) throw;
  }
  return texts;
}

void write_description(ModelFiles& files, int vocabulary, std::optional<DType> type,
                       std::span<const Quantization> merged_onto, bool keeps_mxfp4, const MergedShards& shards,
                       int64_t bytes, const fs::path& folder) {
  Json config = read_json_file(config_json_of(files), [](const Json& whole) { return whole; });
  if (!keeps_mxfp4) config.erase("quantization_config");
  if (type) {
    config["dtype"] = config["torch_dtype"] =
        type == DType::f32 ? "float32" : (type == DType::f16 ? "float16" : "bfloat16");
    if (field(config, "text_config").contains("dtype")) config["text_config"]["dtype"] = config["dtype"];
  }
  const bool is_nested = field(config, "text_config").is_object();
  if (is_nested) config["text_config"]["vocab_size"] = vocabulary;
  if (!is_nested || (config.contains("vocab_size") && config["vocab_size"] < vocabulary))
    config["vocab_size"] = vocabulary;
  config.erase(merged_onto_field);
  for (const Quantization format : merged_onto) config[merged_onto_field].push_back(name_of(format));
  write_file(folder / "config.json", config.dump(2) + "\n");
  Json index{{"metadata", {{"total_size", bytes}}}};
  for (const auto& [shard, tensors] : shards) {
    for (const OutputTensor& tensor : tensors) index["weight_map"][tensor.entry.name] = shard;
  }
  if (!shards.contains("model.safetensors")) write_file(folder / "model.safetensors.index.json", index.dump(2) + "\n");
}

/// Compares the weights with those of the training on a thread of its own, while the merge reads them too.
class BaseModelCheck {
 public:
  BaseModelCheck(const BaseModel& base, ModelWeights& weights, const ModelSpec& spec)
      : result_(std::async(std::launch::async, [&] { base.require_weights(weights, spec, stop_.get_token()); })) {}
  BaseModelCheck(const BaseModelCheck&) = delete;
  BaseModelCheck& operator=(const BaseModelCheck&) = delete;
  ~BaseModelCheck() { stop_.request_stop(); }

  void poll() const {
    if (result_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) wait();
  }
  void wait() const { result_.get(); }

 private:
  std::stop_source stop_;
  std::shared_future<void> result_;
};

}  // namespace

void merge_adapter(const ModelSettings& model, const MergeOptions& options) {
  const fs::path output = new_folder(options.output, "--output");
  const auto files = open_model(model.path);
  ModelSpec spec = read_model_spec(config_json_of(*files));
  require_adapter(options.adapter.folder);
  const AdapterReader adapter(options.adapter.folder, spec);
  spec.vocabulary = vocabulary_with(adapter.spec().tokens, spec);
  BaseModel base = base_model_of(options.adapter.folder);
  if (options.adapter.on_other_weights || !base.needs_comparing(*files)) base.digests.clear();
  if (spec.prequantized && options.onto_original) {
    refuse("--original: model.path is stored in NF4. Name its unquantized version there, and add --other-weights");
  }
  const Quantization trained_on =
      spec.prequantized ? Quantization::nf4 : base.quantization.value_or(model.quantization);
  const Quantization rounding = options.onto_original ? Quantization::none : trained_on;
  const FileTexts texts = text_files(*files, options.adapter.folder);
  ModelWeights weights(*files, spec);
  weights.check_all_used();
  // quantized() would refuse this model. Compare the weights first, since it is probably this adapter's own merge.
  if (std::ranges::count(spec.merged_onto, rounding) > 0) base.require_weights(weights, spec);
  spec = quantized(std::move(spec), rounding);
  // Experts that the adapter leaves alone stay at a quarter of the size.
  const bool keeps_mxfp4 =
      spec.stored_in_mxfp4 && !options.type && std::ranges::count(adapter.spec().targets, experts_target) == 0;
  const MergedShards shards = list_merged(weights, spec, options.type, keeps_mxfp4, adapter.spec().has_tokens());
  int64_t bytes = 0;
  for (const auto& [shard, tensors] : shards) {
    for (const OutputTensor& tensor : tensors) bytes += tensor.entry.bytes;
  }
  const BaseModelCheck check(base, weights, spec);
  std::vector<Quantization> merged_onto = spec.merged_onto;
  if (rounding != Quantization::none) merged_onto.push_back(rounding);

  check_output_folder(output, 0, "--output");
  const StagedOutput staged(output, "--output");
  check_output_folder(output, bytes, "--output");  // now that a killed merge's files are gone
  make_folder(staged.path());
  MatrixMerger merger(weights, adapter);
  const auto write_tensor = [&](const OutputTensor& tensor, File& file) {
    if (tensor.part) return merger.write(*tensor.part, tensor.entry.float_type().value(), file);
    tensor.table ? write_token_table(weights, spec, adapter, tensor, file) : copy_tensor(weights, tensor, file);
  };
  std::optional<ProgressBar> bar(std::in_place, "Merging", bytes);
  int64_t done = 0;
  for (const auto& [shard, tensors] : shards) {
    std::vector<TensorEntry> entries;
    for (const OutputTensor& tensor : tensors) entries.push_back(tensor.entry);
    File file(staged.path() / shard, File::Mode::replace);
    file.write(safetensors_header(entries));
    for (const OutputTensor& tensor : tensors) {
      check.poll();
      write_tensor(tensor, file);
      bar->update(done += tensor.entry.bytes, shard);
    }
    file.sync();
  }
  bar.reset();
  write_description(*files, spec.vocabulary, options.type, merged_onto, keeps_mxfp4, shards, bytes, staged.path());
  write_files(staged.path(), texts);
  check.wait();
  staged.publish();
  if (rounding == Quantization::none) return;
  log("The adapter is merged onto the {0} values that it was trained on. Do not quantize this model to {0} again{1}: "
      "that rounds the adapter away. To quantize, use the adapter on its base model, or merge with --original",
      name_of(rounding), rounding == Quantization::nf4 ? ", as bitsandbytes' load_in_4bit can" : "");
}

}  // namespace pptrain
