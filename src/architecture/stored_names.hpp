#pragma once

// What checkpoints and adapters call the tensors that the table names in one way for all.

#include "pptrain/architecture/model_spec.hpp"

namespace pptrain {

/// In the table's style. Empty for what training leaves out: other towers, and layers that predict further tokens.
std::string table_name_of(const std::string& stored, const ModelSpec& spec);

/// The linear layers that one expert has in place of its share of the fused `weight`, in the order of their rows.
std::vector<std::string> expert_projections(const TensorSpec& weight);
/// Mixtral has names of its own for its experts. Others stay as they are.
std::string as_published(std::string name, const ModelSpec& spec);

}  // namespace pptrain
