#include "pptrain/base/error.hpp"
#include "pptrain/model/block.hpp"

namespace pptrain {

std::unique_ptr<Block> make_block(LayerPlacement& /*place*/, const ExpertsSpec& /*spec*/) {
  refuse("pptrain cannot train this model's layers yet. Choose another model");
}

}  // namespace pptrain
