#include <unistd.h>

#include "pptrain/base/error.hpp"
#include "pptrain/formats/checkpoint.hpp"
#include "targets.hpp"

namespace pptrain::testing {
namespace {

const MatrixShape saved_tensor{"tensor", 2, 2};
const std::vector<float> saved_values{1, -2, 3.5F, 4};
const RunRecord saved_record{{3, 12, 2, 2, 1.5, {10, 1, 0, 1}}, {{"key", "value"}}, "{\"step\": 1}\n"};

/// Under a name of its own, since HDF5 resolves links.
fs::path scratch_checkpoint() { return fs::temp_directory_path() / fmt::format("pptrain-fuzz-{}", getpid()); }

/// Any error is a fair answer to damage, but what is read must be what was saved.
bool check_checkpoint(std::string_view input) {
  const TemporaryPath path(scratch_checkpoint());
  File(path.get(), File::Mode::replace).write(input);
  RunRecord record;
  std::vector<float> values;
  try {
    const CheckpointReader reader(path.get());
    record = reader.record();
    values = reader.read(StatePart::weights, saved_tensor);
  } catch (const std::runtime_error&) {
    return false;
  }
  expect(values == saved_values && record.identity == saved_record.identity && record.metrics == saved_record.metrics &&
             record.progress.step == saved_record.progress.step,
         "a checkpoint to be read as it was saved");
  return true;
}

std::vector<std::string> checkpoint_seeds() {
  const TemporaryPath folder(scratch_checkpoint());
  make_folder(folder.get());
  CheckpointWriter writer(folder.get() / "seed", saved_record);
  writer.add(StatePart::weights, saved_tensor, saved_values);
  writer.commit();
  return {read_file(folder.get() / "seed")};
}

}  // namespace

Target checkpoint_target() { return {"checkpoint", check_checkpoint, checkpoint_seeds}; }

}  // namespace pptrain::testing
