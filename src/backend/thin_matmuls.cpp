// LoRA's matmuls as library GEMMs: on the CPU, and for what a GPU's fused kernels do not cover.

#include "pptrain/backend/profile.hpp"

namespace pptrain {
namespace {

Tensor masked(Backend& backend, const Tensor& input, const DropoutMask& mask, const DropoutContext& context) {
  if (mask.probability == 0) return input;
  backend.drop(input, mask, context);
  return context.scratch;
}

}  // namespace

void Backend::run_thin_matmuls(const Tensor& input, const InputPreparation& preparation) {
  for (const ThinMatmul& thin : preparation.thin_matmuls) {
    const ProfileScope scope(*this, labels::lora);
    const Tensor columns =
        masked(*this, input.column_range(thin.first_column, thin.factor.rows), thin.mask, preparation.dropout);
    matmul(columns, thin.factor, preparation.scale, thin.result, Write::replace);
    if (!thin.factor_gradient.empty())
      matmul(transpose(columns), thin.forward_low, 1, thin.factor_gradient, Write::add);
  }
}

void Backend::add_factor_gradients(const Tensor& forward_input, const Epilogue& epilogue) {
  if (!epilogue.has_factor_gradients()) return;
  const ProfileScope scope(*this, labels::lora);
  for (const LoraDelta& delta : epilogue.deltas) {
    matmul(transpose(masked(*this, forward_input, delta.mask, epilogue.dropout)), delta.low, 1, delta.factor_gradient,
           Write::add);
  }
}

}  // namespace pptrain
