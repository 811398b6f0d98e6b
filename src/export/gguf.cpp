// GGUF version 3: keys, then each tensor's description, then their aligned data.

#include "exported_adapter.hpp"
#include "gguf_tensors.hpp"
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

int64_t padded_bytes(const GgufTensor& tensor) {
  int64_t bytes = size_of(DType::f32);
  for (const int64_t size : tensor.sizes) bytes *= size;
  return round_up(bytes, gguf_alignment);
}

}  // namespace

void export_gguf(const ModelSettings& model, const AdapterChoice& choice, const fs::path& output) {
  const ExportedAdapter adapter(model, choice);
  const ModelSpec& spec = adapter.spec;
  const AdapterSpec& lora = adapter.reader.spec();
  if (lora.dora) refuse("llama.cpp has no DoRA. Run `pptrain merge`, and convert the merged model");
  if (lora.has_tokens()) {
    refuse(
        "the adapter trains tokens, and llama.cpp's adapters cannot replace rows of the embedding or add to the "
        "tokenizer. Run `pptrain merge`, and convert the merged model");
  }
  if (fs::exists(output)) refuse("--gguf: {} exists. Remove it, or name a new file", output.string());
  adapter.require_base_model();
  const std::vector<GgufTensor> tensors = gguf_tensors(spec, adapter.reader);

  std::string header = "GGUF";
  append_gguf(header, uint32_t{3}, uint64_t{tensors.size()}, uint64_t{4});
  append_gguf(header, "general.architecture", gguf_string_value, spec.gguf_architecture);
  append_gguf(header, "general.type", gguf_string_value, "adapter");
  append_gguf(header, "adapter.type", gguf_string_value, "lora");
  append_gguf(header, "adapter.lora.alpha", gguf_float_value,
              lora.scale() * static_cast<float>(lora.rank));  // llama.cpp has no rsLoRA
  int64_t offset = 0;
  for (const GgufTensor& tensor : tensors) {
    append_gguf(header, tensor.name, static_cast<uint32_t>(tensor.sizes.size()));
    for (const int64_t size : tensor.sizes) append_gguf(header, size);
    append_gguf(header, gguf_f32_tensor, offset);
    offset += padded_bytes(tensor);
  }
  header.resize(round_up(std::ssize(header), gguf_alignment));

  const StagedOutput staged(fs::absolute(output), "--gguf");
  File file(staged.path(), File::Mode::replace);
  file.write(header);
  for (const GgufTensor& tensor : tensors) {
    std::vector<float> values = tensor.values();
    values.resize(padded_bytes(tensor) / size_of(DType::f32));
    file.write(std::as_bytes(std::span(values)));
  }
  file.sync();
  staged.publish();
}

}  // namespace pptrain
