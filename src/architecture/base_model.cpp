#include "pptrain/architecture/base_model.hpp"

#include "pptrain/architecture/adapter_files.hpp"
#include "pptrain/base/digest.hpp"
#include "pptrain/base/json.hpp"
#include "pptrain/base/numbers.hpp"

namespace pptrain {
namespace {

constexpr int64_t slice_bytes = 4 * mebibyte;

std::string digest_of(const StoredMatrix& stored) {
  Digest digest;
  const int64_t size = stored.rows * stored.row_bytes();
  std::vector<std::byte> slice;
  for (int64_t offset = 0; offset < size; offset += slice_bytes) {
    slice.resize(std::min(slice_bytes, size - offset));
    stored.read(offset, slice);
    digest.add(slice);
  }
  return digest.hex();
}

/// A tensor counts as the training loaded it, which is not always as it is stored.
StoredMatrix as_loaded(const std::string& name, ModelWeights& weights, const ModelSpec& spec) {
  const TensorSpec* tensor = spec.tensors.find(name);
  if (!tensor) return weights.packed(spec.tensors.at(name.substr(0, name.rfind('.')))).value().scales;
  const std::optional<PackedWeight> packed = weights.packed(*tensor);
  StoredMatrix loaded = packed ? packed->codes : weights.stored(*tensor, spec);
  loaded.rows = std::min(loaded.rows, tensor->rows);  // without those of added tokens
  return loaded;
}

bool is_of_a_run(const fs::path& adapter) {
  return (adapter.filename() == "adapter" || adapter.filename() == "best_adapter") &&
         fs::exists(adapter / adapter_weights_name) &&
         SafetensorsReader(adapter / adapter_weights_name).notes().contains("step");
}

}  // namespace

void BaseModel::require_digest(const std::string& tensor, const std::string& digest) const {
  if (!digests.contains(tensor) || digests.at(tensor) == digest) return;
  refuse(
      "model.path is not the model that the adapter was trained on: its {} has other values. Name that model{}, and "
      "not a merge, which has the adapter already. --other-weights uses this one all the same",
      tensor, revision.empty() ? "" : fmt::format(" (on the Hub, OWNER/NAME@{})", revision));
}

void BaseModel::require_weights(ModelWeights& weights, const ModelSpec& spec, const std::stop_token& stop) const {
  for (const auto& [tensor, digest] : digests) {
    if (stop.stop_requested()) return;
    if (weights.has(tensor)) require_digest(tensor, digest_of(as_loaded(tensor, weights, spec)));
  }
}

BaseModel base_model_in(const Identity& identity) {
  BaseModel base;
  for (const auto& [key, value] : identity) {
    if (key == revision_key) base.revision = value;
    if (key == "model.quantization") base.quantization = quantization_named(value);
    if (key.starts_with(tensor_prefix)) base.digests[key.substr(tensor_prefix.size())] = value;
  }
  return base;
}

BaseModel base_model_of(const fs::path& adapter) {
  if (!fs::exists(adapter / base_model_file)) {
    const fs::path folder = fs::canonical(adapter);
    const auto record = is_of_a_run(folder) ? newest_record_in(folder.parent_path() / "checkpoints") : std::nullopt;
    return record ? base_model_in(record->identity) : BaseModel{};
  }
  BaseModel base = read_json_file(adapter / base_model_file, [](const Json& file) {
    return BaseModel{{}, quantization_named(file.at("quantization").get<std::string>()), file.at("xxh128")};
  });
  base.revision = read_json_file(adapter / adapter_config_name,
                                 [](const Json& config) { return field_or<std::string>(config, "revision", ""); });
  return base;
}

std::string base_model_text(const BaseModel& base) {
  return Json{{"quantization", name_of(base.quantization.value())}, {"xxh128", base.digests}}.dump(2) + "\n";
}

}  // namespace pptrain
