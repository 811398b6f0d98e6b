#include "keys.hpp"

namespace pptrain {

std::span<const Key<DataSource>> source_keys() {
  static const std::vector<Key<DataSource>> keys{
      {"path", "", "Required. A JSON Lines file. `[[data]]` and `[[eval_data]]` may each stand several times.",
       [](DataSource& s, const Value& v) { s.path = v.path(); }},
      {"eval_fraction", "0.0", "The share of this file that is held out for evaluation.",
       [](DataSource& s, const Value& v) { s.eval_fraction = v.fraction(); }},
  };
  return keys;
}

}  // namespace pptrain
