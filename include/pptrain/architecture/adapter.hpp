#pragma once

// A LoRA adapter's form and its tensors.

#include <cmath>
#include <functional>
#include <set>

#include "pptrain/architecture/model_spec.hpp"
#include "pptrain/formats/safetensors.hpp"

namespace pptrain {

/// The matrices that have a row for each token.
enum class TokenTable : uint8_t { embedding, head };
inline constexpr std::array token_tables{TokenTable::embedding, TokenTable::head};
inline const std::string& tensor_name_of(TokenTable table) {
  return table == TokenTable::embedding ? tensor_names::embedding : tensor_names::head;
}

/// By TokenTable, the tokens whose rows an adapter replaces, in the order of those rows. Tied tables have the same.
using TokenLists = std::array<std::vector<int32_t>, token_tables.size()>;
/// One-hot matmuls pick the rows, and their cost grows with the count.
inline constexpr int most_trained_tokens = 4096;
/// With a row for each of these tokens.
int vocabulary_with(const TokenLists& tokens, const ModelSpec& model);

struct AdapterSpec {
  int rank = 0;
  double alpha = 0;
  double dropout = 0;
  std::vector<std::string> targets;  ///< in the model's order
  bool rslora = false;
  bool dora = false;
  int first_layer = 0;
  int last_layer = INT32_MAX;
  TokenLists tokens{};

  const std::vector<int32_t>& tokens_in(TokenTable table) const { return tokens[static_cast<size_t>(table)]; }
  bool has_tokens() const { return tokens != TokenLists{}; }
  /// Appends to both lists those that they lack.
  void train_tokens(const std::set<int32_t>& more);
  /// The backward pass ends in this layer, or with -1 in the embedding.
  int lowest_trained_layer() const { return tokens_in(TokenTable::embedding).empty() ? first_layer : -1; }
  float scale() const { return static_cast<float>(alpha / (rslora ? std::sqrt(rank) : rank)); }
  /// Ranks are stored rounded up, for aligned matmuls. The extra weights are zero, and so are their gradients.
  int64_t stored_rank() const { return round_up(rank, 8); }
  bool covers(int layer) const { return layer >= first_layer && layer <= last_layer; }
  bool adapts(const TensorSpec& tensor) const {
    return tensor.projection && covers(tensor.layer) && std::ranges::count(targets, tensor.projection->target) > 0;
  }
  bool has_form_of(const AdapterSpec& other) const {
    return rank == other.rank && scale() == other.scale() && targets == other.targets && dora == other.dora &&
           first_layer == other.first_layer && last_layer == other.last_layer && tokens == other.tokens;
  }
};

/// An adapter computes B x A x input. DoRA adds a magnitude for each output. Trained tokens have whole rows.
enum class LoraPart : uint8_t { a, b, magnitudes, token_rows };

/// PEFT's files and checkpoints have it in `shape`. The parameter store has it in device_shape(), where B's rows and
/// the magnitudes are in the order of the frozen weight's rows. For experts, both have A as [experts * rank, inputs],
/// expert after expert. Their B is [experts * outputs, rank] on the device, likewise, and [outputs, rank * experts] in
/// files, where expert e owns columns e, e + experts and so on.
struct AdapterTensor {
  MatrixShape shape;
  int layer = 0;
  LoraPart part = LoraPart::a;
  int experts = 0;
  RowOrder order{};
  TokenTable table{};  ///< of token rows

  MatrixShape device_shape() const;
  std::vector<float> to_device_order(std::vector<float> values) const;
  std::vector<float> to_file_order(std::vector<float> values) const;
};

std::string adapter_tensor_name(const TensorSpec& weight, LoraPart part);
/// There are none unless `weight` is adapted.
std::vector<AdapterTensor> adapter_tensors_of(const TensorSpec& weight, const AdapterSpec& adapter);
/// They count as part of the first layer, or of the last, whose stage has that table.
AdapterTensor token_rows_of(const ModelSpec& model, const AdapterSpec& adapter, TokenTable table);
/// Those that files hold. A tied head's rows are left out, since they are the embedding's.
std::vector<AdapterTensor> token_tensors(const ModelSpec& model, const AdapterSpec& adapter);
/// All that files hold.
std::vector<AdapterTensor> adapter_tensors(const ModelSpec& model, const AdapterSpec& adapter);

}  // namespace pptrain
