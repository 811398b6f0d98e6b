#pragma once

#include "pptrain/architecture/adapter_files.hpp"
#include "pptrain/export/export.hpp"

namespace pptrain {

/// An adapter on its way to another form, with its model. That needs only config.json, and no weights.
struct ExportedAdapter {
  ExportedAdapter(const ModelSettings& model, const AdapterChoice& adapter);

  /// Unless the user accepts other weights, or the model has none.
  void require_base_model() const;

  AdapterChoice choice;
  std::unique_ptr<ModelFiles> files;
  ModelSpec spec;
  AdapterReader reader;
};

}  // namespace pptrain
