#pragma once

// The tensors of a merged model, which has the names and the shards of the original.

#include "merged_matrix.hpp"

namespace pptrain {

struct OutputTensor {
  TensorEntry entry;
  std::string source;                 ///< its name in the original
  std::optional<StoredPart> part{};   ///< of a projection
  std::optional<TokenTable> table{};  ///< if the adapter has tokens; all else is only copied
};
using MergedShards = std::map<std::string, std::vector<OutputTensor>>;

/// Quantized weights come out in the model's float type, except for MXFP4 with `keeps_mxfp4`.
MergedShards list_merged(ModelWeights& weights, const ModelSpec& spec, std::optional<DType> wanted, bool keeps_mxfp4,
                         bool has_tokens);
/// With the rows that the adapter has for it, and any others by which it has grown.
void write_token_table(ModelWeights& weights, const ModelSpec& spec, const AdapterReader& adapter,
                       const OutputTensor& tensor, File& file);
void copy_tensor(ModelWeights& weights, const OutputTensor& tensor, File& file);

}  // namespace pptrain
