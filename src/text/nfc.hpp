#pragma once

#include "piece.hpp"

namespace pptrain {

/// A step that puts text into Unicode's normal form C, as Hugging Face's tokenizers know it.
void compose_characters(const Piece& piece, const PieceSink& next);

}  // namespace pptrain
