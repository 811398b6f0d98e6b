#pragma once

#include "record_encoder.hpp"

namespace pptrain {

/// The tokenized examples of one set.
struct PreparedSet {
  std::shared_ptr<const File> file;
  std::deque<ExamplePlace> places;
  std::string digest;  ///< of the examples alone
  SetReport report;
  bool from_cache = false;
  bool used_date = false;
};

/// From the cache, or else from the set's files.
PreparedSet prepare_set(const NamedSet& set, const Config& config, ModelFiles& model, const EncoderSetup& setup);

}  // namespace pptrain
