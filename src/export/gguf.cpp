// GGUF version 3: keys, then each tensor's description, then their aligned data.

#include "pptrain/architecture/adapter_files.hpp"
#include "pptrain/architecture/base_model.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/export/export.hpp"
#include "pptrain/formats/little_endian.hpp"
#include "staged_output.hpp"

namespace pptrain {
namespace {

constexpr int64_t gguf_alignment = 32;
constexpr uint32_t gguf_float_value = 6;
constexpr uint32_t gguf_string_value = 8;
constexpr uint32_t gguf_f32_tensor = 0;

template <class... Parts>
void append_gguf(std::string& header, const Parts&... parts) {
  const auto append = [&]<class Part>(const Part& part) {
    if constexpr (std::is_arithmetic_v<Part>) {
      header += little_endian(part);
    } else {
      append_gguf(header, uint64_t{std::string_view(part).size()});
      header += part;
    }
  };
  (append(parts), ...);
}

/// llama.cpp's RoPE may pair neighbouring columns of a head, where transformers pairs its two halves.
std::vector<float> interleave_halves(const std::vector<float>& b, int64_t head_size, int64_t rank) {
  std::vector<float> reordered(b.size());
  for (int64_t row = 0; row < std::ssize(b) / rank; ++row) {
    const int64_t within = row % head_size;
    std::copy_n(&b[(row - within + within % 2 * head_size / 2 + within / 2) * rank], rank, &reordered[row * rank]);
  }
  return reordered;
}

/// The export itself needs only config.json, so a folder without weights passes.
void require_base_model(ModelFiles& files, const ModelSpec& spec, const fs::path& adapter) {
  const BaseModel base = base_model_of(adapter);
  if (!base.needs_comparing(files)) return;
  if (!files.find("model.safetensors.index.json") && !files.find("model.safetensors")) return;
  ModelWeights weights(files);
  base.require_weights(weights, spec);
}

}  // namespace

void export_gguf(const ModelSettings& model, const AdapterChoice& choice, const fs::path& output) {
  const auto files = open_model(model.path);
  const ModelSpec spec = read_model_spec(config_json_of(*files));
  require_adapter(choice.folder);
  const AdapterReader adapter(choice.folder, spec);
  const AdapterSpec& lora = adapter.spec();
  if (lora.dora) refuse("llama.cpp has no DoRA. Run `pptrain merge`, and convert the merged model");
  if (fs::exists(output)) refuse("--gguf: {} exists. Remove it, or name a new file", output.string());
  if (!choice.on_other_weights) require_base_model(*files, spec, choice.folder);
  std::vector<std::pair<AdapterTensor, ProjectionInfo>> tensors;
  for (const TensorSpec& weight : spec.tensors.all()) {
    for (const AdapterTensor& tensor : adapter_tensors_of(weight, lora))
      tensors.emplace_back(tensor, *weight.projection);
  }
  const auto padded_bytes = [](const AdapterTensor& tensor) {
    return round_up(tensor.shape.rows * tensor.shape.columns * size_of(DType::f32), gguf_alignment);
  };

  std::string header = "GGUF";
  append_gguf(header, uint32_t{3}, uint64_t{tensors.size()}, uint64_t{4});
  append_gguf(header, "general.architecture", gguf_string_value, spec.gguf_architecture);
  append_gguf(header, "general.type", gguf_string_value, "adapter");
  append_gguf(header, "adapter.type", gguf_string_value, "lora");
  append_gguf(header, "adapter.lora.alpha", gguf_float_value,
              lora.scale() * static_cast<float>(lora.rank));  // llama.cpp has no rsLoRA
  int64_t offset = 0;
  for (const auto& [tensor, projection] : tensors) {
    append_gguf(header, projection.gguf_name + (tensor.part == LoraPart::a ? ".lora_a" : ".lora_b"), uint32_t{2},
                tensor.shape.columns, tensor.shape.rows, gguf_f32_tensor, offset);
    offset += padded_bytes(tensor);
  }
  header.resize(round_up(std::ssize(header), gguf_alignment));

  const StagedOutput staged(fs::absolute(output), "--gguf");
  File file(staged.path(), File::Mode::replace);
  file.write(header);
  for (const auto& [tensor, projection] : tensors) {
    std::vector<float> values = adapter.read(tensor);
    if (tensor.part == LoraPart::b && projection.gguf_head_size > 0)
      values = interleave_halves(values, projection.gguf_head_size, lora.rank);
    values.resize(padded_bytes(tensor) / size_of(DType::f32));
    file.write(std::as_bytes(std::span(values)));
  }
  file.sync();
  staged.publish();
}

}  // namespace pptrain
