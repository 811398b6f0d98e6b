#include "merged_shards.hpp"

#include <cstring>
#include <set>

#include "pptrain/base/error.hpp"
#include "slices.hpp"

namespace pptrain {
namespace {

std::map<std::string, StoredPart> merged_parts(const ModelWeights& weights, const ModelSpec& spec, bool keeps_mxfp4) {
  std::map<std::string, StoredPart> parts;
  for (const TensorSpec& tensor : spec.tensors.all()) {
    if (!tensor.projection || (keeps_mxfp4 && tensor.format == Quantization::mxfp4)) continue;
    for (const StoredPart& part : weights.parts_of(tensor)) parts[part.name] = part;
  }
  return parts;
}

void mark_token_table(ModelWeights& weights, const ModelSpec& spec, OutputTensor& tensor) {
  for (const TokenTable table : token_tables) {
    const StoredPart part = weights.parts_of(spec.tensors.at(tensor_name_of(table)))[0];
    if (part.name != tensor.source) continue;
    weights.values_of(part);  // refuses another type or shape
    tensor.table = table;
    tensor.entry.shape = {spec.vocabulary, spec.hidden};
  }
}

void set_merged_type(TensorEntry& entry, bool was_quantized, DType model_type, std::optional<DType> wanted) {
  const std::optional<DType> own = was_quantized ? model_type : entry.float_type();
  if (!own) return;
  // What a model in 16 bits keeps in fp32 needs it, such as a router's bias.
  const bool is_sensitive = own == DType::f32 && model_type != DType::f32;
  entry.set_type(is_sensitive ? *own : wanted.value_or(*own));
}

}  // namespace

MergedShards list_merged(ModelWeights& weights, const ModelSpec& spec, std::optional<DType> wanted, bool keeps_mxfp4,
                         bool has_tokens) {
  ModelShards& stored = weights.shards();
  const std::map<std::string, StoredPart> parts = merged_parts(weights, spec, keeps_mxfp4);
  for (const auto& [name, part] : parts) stored.shard_of(name);  // refuses one that is missing
  const DType model_type = weights.stored_type();
  stored.open_all();
  std::set<std::string> dropped;
  MergedShards shards;
  for (const auto& [name, shard] : stored.shard_by_tensor()) {
    const std::vector<std::string> companions = weights.companions_of(name);
    const bool dequantizes = !companions.empty() && (parts.contains(name) || spec.stored_in_fp8);
    if (dequantizes) dropped.insert(companions.begin(), companions.end());
    if (!companions.empty() && !dequantizes && spec.prequantized)
      refuse("the checkpoint has {}, a quantized part outside the text model. Merge onto the original checkpoint",
             name);
    OutputTensor tensor{stored.shard_of(name).entry(name), name};
    if (parts.contains(name)) {
      tensor.part = parts.at(name);
      tensor.entry.shape = tensor.part->plain_shape();
      if (name.ends_with("_blocks")) tensor.entry.name.resize(name.size() - std::strlen("_blocks"));
      if (!dequantizes) weights.values_of(*tensor.part);  // refuses another type or shape
    }
    if (has_tokens) mark_token_table(weights, spec, tensor);
    set_merged_type(tensor.entry, dequantizes, model_type, wanted);
    shards[shard].push_back(tensor);
  }
  for (auto& [shard, tensors] : shards)
    std::erase_if(tensors, [&](const OutputTensor& tensor) { return dropped.contains(tensor.source); });
  std::erase_if(shards, [](const auto& shard) { return shard.second.empty(); });
  return shards;
}

void write_token_table(ModelWeights& weights, const ModelSpec& spec, const AdapterReader& adapter,
                       const OutputTensor& tensor, File& file) {
  const StoredMatrix frozen = weights.stored(spec.tensors.at(tensor_name_of(tensor.table.value())), spec);
  const TokenTable table = spec.tied_embeddings ? TokenTable::embedding : tensor.table.value();
  const std::vector<int32_t>& tokens = adapter.spec().tokens_in(table);
  const std::vector<float> rows =
      tokens.empty() ? std::vector<float>() : adapter.read(token_rows_of(spec, adapter.spec(), table));
  write_in_slices(file, frozen.rows, frozen.columns, [&](Slice& slice) {
    slice.read_values(frozen);
    for (int64_t row = 0; row < std::ssize(tokens); ++row) {
      if (const int64_t at = tokens[row] - slice.first; at >= 0 && at < slice.rows)
        std::copy_n(&rows[row * frozen.columns], frozen.columns, &slice.values[at * frozen.columns]);
    }
    slice.store_values_as(tensor.entry.float_type().value());
  });
}

void copy_tensor(ModelWeights& weights, const OutputTensor& tensor, File& file) {
  const SafetensorsReader& shard = weights.shards().shard_of(tensor.source);
  const TensorEntry& stored = shard.entry(tensor.source);
  const DType type = stored.float_type().value_or(DType::u8);
  const StoredMatrix column{shard.bytes(tensor.source).read, type, stored.bytes / size_of(type), 1};
  write_as(file, weights.from_fp8(tensor.source).value_or(column), tensor.entry.float_type().value_or(DType::u8));
}

}  // namespace pptrain
