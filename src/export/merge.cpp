#include "merged_matrix.hpp"
#include "pptrain/core/log.hpp"
#include "pptrain/diagnose/device.hpp"
#include "pptrain/export/export.hpp"
#include "pptrain/formats/json.hpp"
#include "slices.hpp"

namespace pptrain {
namespace {

/// One tensor of the result.
struct OutputTensor {
  TensorEntry entry;
  std::optional<std::pair<int, size_t>> linear;  ///< its layer and projection, unless it is only copied
};
using Shards = std::map<std::string, std::vector<OutputTensor>>;

Shards list_output(ModelWeights& weights, const ModelSpec& spec, std::optional<DType> wanted) {
  std::map<std::string, std::pair<int, size_t>> linears;
  const std::vector<Projection> projections = spec.projections();
  for (int layer = 0; layer < spec.layers; ++layer) {
    for (size_t i = 0; i < projections.size(); ++i)
      linears[weights.stored_name(projections[i].path(layer) + ".weight")] = {layer, i};
  }
  Shards shards;
  for (const auto& [name, shard] : weights.shard_by_stored_name()) {
    if (const size_t end = name.find(".weight."); end != std::string::npos) {
      if (linears.contains(name.substr(0, end + std::strlen(".weight")))) continue;  // its scales
      refuse("the checkpoint has {}, a quantized part outside the text model. Merge onto the original checkpoint",
             name);
    }
    OutputTensor tensor{weights.open(shard).entry(name), std::nullopt};
    if (linears.contains(name)) {
      tensor.linear = linears.at(name);
      const Projection& projection = projections[tensor.linear->second];
      tensor.entry.shape = {projection.outputs, projection.inputs};
      if (spec.prequantized) tensor.entry.set_type(spec.stored_type);
    }
    if (tensor.entry.float_type()) tensor.entry.set_type(wanted.value_or(*tensor.entry.float_type()));
    shards[shard].push_back(tensor);
  }
  return shards;
}

void copy_tensor(const SafetensorsReader& shard, const TensorEntry& entry, File& file) {
  const TensorEntry& stored = shard.entry(entry.name);
  const DType type = stored.float_type().value_or(DType::u8);
  const StoredMatrix column{shard.bytes(entry.name).read, type, stored.bytes / size_of(type), 1};
  write_as(file, column, entry.float_type().value_or(DType::u8));
}

void write_description(ModelFiles& files, const MergeOptions& options, const Shards& shards, int64_t bytes,
                       const fs::path& folder) {
  Json config = read_json_file(config_json_of(files), [](const Json& whole) { return whole; });
  config.erase("quantization_config");
  if (options.type) {
    config["dtype"] = config["torch_dtype"] =
        options.type == DType::f32 ? "float32" : (options.type == DType::f16 ? "float16" : "bfloat16");
  }
  write_file(folder / "config.json", config.dump(2) + "\n");
  Json index{{"metadata", {{"total_size", bytes}}}};
  for (const auto& [shard, tensors] : shards) {
    for (const OutputTensor& tensor : tensors) index["weight_map"][tensor.entry.name] = shard;
  }
  if (!shards.contains("model.safetensors")) write_file(folder / "model.safetensors.index.json", index.dump(2) + "\n");
  for (const char* name :
       {"generation_config.json", "tokenizer.model", "preprocessor_config.json", "processor_config.json"}) {
    if (const auto source = files.find(name)) write_file(folder / name, read_file(*source));
  }
  for (const char* name : tokenizer_file_names) {
    const auto source = fs::exists(options.adapter / name) ? options.adapter / name : files.find(name);
    if (source) write_file(folder / name, read_file(*source));
  }
}

}  // namespace

void merge_adapter(const ModelSettings& model, const MergeOptions& options) {
  const fs::path output = fs::weakly_canonical(options.output / "").parent_path();
  if (fs::exists(output) && !fs::is_empty(output))
    refuse("--output: {} is not empty. Name a new folder", options.output.string());
  const auto files = open_model(model.path);
  const ModelSpec spec = read_model_spec(config_json_of(*files));
  require_adapter(options.adapter);
  const AdapterReader adapter(options.adapter, spec);
  ModelWeights weights(*files);
  weights.check_all_used(spec);
  const Shards shards = list_output(weights, spec, options.type);
  int64_t bytes = 0;
  for (const auto& [shard, tensors] : shards) {
    for (const OutputTensor& tensor : tensors) bytes += tensor.entry.bytes;
  }
  check_output_folder(output, bytes, "--output");
  if (spec.prequantized) log("The checkpoint is quantized, so the adapter is merged onto its dequantized weights");

  const TemporaryPath partial(output.string() + ".partial");
  make_folder(partial.get());
  MatrixMerger merger(spec, weights, adapter, options.onto_dequantized ? model.quantization : Quantization::none);
  ProgressBar bar("Merging", bytes);
  int64_t done = 0;
  for (const auto& [shard, tensors] : shards) {
    std::vector<TensorEntry> entries;
    for (const OutputTensor& tensor : tensors) entries.push_back(tensor.entry);
    File file(partial.get() / shard, File::Mode::replace);
    file.write(safetensors_header(entries));
    for (const OutputTensor& tensor : tensors) {
      tensor.linear ? merger.write(tensor.linear->first, tensor.linear->second, tensor.entry.float_type().value(), file)
                    : copy_tensor(weights.open(shard), tensor.entry, file);
      bar.update(done += tensor.entry.bytes, shard);
    }
    file.sync();
  }
  write_description(*files, options, shards, bytes, partial.get());
  rename_durably(partial.get(), output);
}

}  // namespace pptrain
