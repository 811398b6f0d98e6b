#include "memory_files.hpp"
#include "pptrain/formats/safetensors.hpp"
#include "refusals.hpp"
#include "targets.hpp"

namespace pptrain::testing {
namespace {

bool check_safetensors(std::string_view input) {
  const MemoryFile file(input);
  return is_accepted([&] {
    const SafetensorsReader reader(file.path());
    for (const std::string& name : reader.names()) {
      expect(reader.matrix(name, name == "b" ? 2 : 1, 4, "").read_floats().size() <= input.size(),
             "no more values than the file holds");
    }
  });
}

std::vector<std::string> safetensors_seeds() {
  return {safetensors_header({{"a", "F32", {1, 4}, 16}, {"b", "F32", {2, 4}, 32}}) +
          std::string(12 * sizeof(float), '\1')};
}

}  // namespace

Target safetensors_target() { return {"safetensors", check_safetensors, safetensors_seeds}; }

}  // namespace pptrain::testing
