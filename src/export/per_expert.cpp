// An adapter with a linear layer for each expert's gate, up and down.

#include "exported_adapter.hpp"
#include "pptrain/architecture/base_model.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/text/tokenizer_files.hpp"
#include "staged_output.hpp"

namespace pptrain {
namespace {

/// One of the adapter's tensors, and the tensors that it becomes.
struct SplitTensor {
  AdapterTensor fused;
  std::vector<ExpertPiece> pieces;
};

std::vector<SplitTensor> split_tensors(const ModelSpec& spec, const AdapterSpec& lora) {
  std::vector<SplitTensor> tensors;
  for (const TensorSpec& weight : spec.tensors.all()) {
    for (const AdapterTensor& tensor : adapter_tensors_of(weight, lora))
      tensors.push_back(
          {tensor, weight.experts > 0 ? expert_pieces(spec, weight, tensor) : std::vector{ExpertPiece{tensor.shape}}});
  }
  for (const AdapterTensor& tensor : token_tensors(spec, lora))
    tensors.push_back({tensor, {ExpertPiece{tensor.shape}}});
  return tensors;
}

void write_split_weights(const ExportedAdapter& adapter, const fs::path& path) {
  const std::vector<SplitTensor> tensors = split_tensors(adapter.spec, adapter.reader.spec());
  std::vector<TensorEntry> entries;
  for (const SplitTensor& tensor : tensors) {
    for (const auto& [shape, first_row] : tensor.pieces)
      entries.emplace_back(TensorEntry{shape.name, {}, {shape.rows, shape.columns}}).set_type(DType::f32);
  }
  File file(path, File::Mode::replace);
  file.write(safetensors_header(entries));
  for (const auto& [fused, pieces] : tensors) {
    std::vector<float> values = adapter.reader.read(fused);
    if (fused.experts > 0) values = fused.to_device_order(std::move(values));
    for (const auto& [shape, first_row] : pieces)
      file.write(std::as_bytes(std::span(values).subspan(first_row * shape.columns, shape.rows * shape.columns)));
  }
  file.sync();
}

FileTexts companions_in(const fs::path& folder) {
  std::vector<const char*> names{tool_template_file, generation_config_file, base_model_file};
  names.insert(names.end(), tokenizer_file_names.begin(), tokenizer_file_names.end());
  FileTexts texts;
  for (const char* name : names) {
    if (fs::exists(folder / name)) texts[name] = read_file(folder / name);
  }
  return texts;
}

}  // namespace

void export_per_expert(const ModelSettings& model, const AdapterChoice& choice, const fs::path& output) {
  const fs::path folder = new_folder(output, "--per-expert");
  const ExportedAdapter adapter(model, choice);
  const AdapterSpec& lora = adapter.reader.spec();
  if (std::ranges::count(lora.targets, experts_target) == 0)
    refuse("--per-expert: the adapter in {} adapts no experts. Use it as it is", choice.folder.string());
  adapter.require_base_model();
  FileTexts texts = companions_in(choice.folder);
  texts[adapter_config_name] = adapter_config_text(*adapter.files, adapter.spec, lora, ExpertsForm::per_expert);
  const StagedOutput staged(folder, "--per-expert");
  make_folder(staged.path());
  write_split_weights(adapter, staged.path() / adapter_weights_name);
  write_files(staged.path(), texts);
  staged.publish();
}

}  // namespace pptrain
