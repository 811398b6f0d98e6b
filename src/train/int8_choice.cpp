#include "int8_choice.hpp"

#include "pptrain/base/log.hpp"
#include "pptrain/model/int8_error.hpp"

namespace pptrain {
namespace {

constexpr double tolerated_error = 0.04;

template <class Visit>
void for_each_entry(const ModelSetup& model, const Visit& visit) {
  for (int layer = 0; layer < model.spec.layers; ++layer) {
    for (const Product product : all_products) {
      for (const Direction direction : {Direction::forward, Direction::backward}) visit(layer, product, direction);
    }
  }
}

void report_choice(const ModelSetup& model, std::vector<double> errors, std::span<const uint8_t> choice) {
  constexpr std::array names{"qkv", "o", "gate and up", "down"};
  std::vector<std::string> excluded;
  for_each_entry(model, [&](int layer, Product product, Direction direction) {
    const size_t entry = entry_of(layer, product, direction);
    if (choice[entry] != 0) return;
    excluded.push_back(fmt::format("layer {} {} {} ({:.1f}%)", layer, names.at(static_cast<size_t>(product)),
                                   direction == Direction::forward ? "forward" : "backward", 100 * errors[entry]));
  });
  constexpr size_t most_named = 8;
  std::ranges::sort(errors);
  log("Products: {:.1f}% of the frozen weights run in int8; the median error is {:.1f}%{}{}",
      100 * int8_share_of(model, choice), 100 * errors[errors.size() / 2],
      excluded.empty() ? "" : ". Left exact: ", list_some(excluded, most_named, ", "));
}

/// The start of the first batch, as far as a micro-batch of any layout holds it.
Examples calibration_examples(const Examples& first_batch, int64_t longest_example) {
  Examples chosen;
  for (int64_t i = 0; i < first_batch.size(); ++i) {
    if (std::ssize(chosen.tokens) + first_batch[i].length() <= longest_example) chosen.add(first_batch[i]);
  }
  return chosen;
}

}  // namespace

std::vector<uint8_t> choose_int8_matmuls(const World& world, LoadedModel& model, const Examples& first_batch,
                                         int64_t longest_example) {
  constexpr float target_weight = 16;    // within fp16's range; the errors are relative
  Layout in_one_piece = model.layout();  // so that every layout measures the same
  in_one_piece.replicas = in_one_piece.chunks = 1;
  in_one_piece.micro_batch_tokens = in_one_piece.token_capacity;
  const auto sample = pack(calibration_examples(first_batch, longest_example), in_one_piece, model.replica(), {});
  std::vector<double> errors = model.stage().measure_8_bit_errors(sample, target_weight);
  world.sum(errors);  // one rank has measured each
  std::vector<uint8_t> choice(errors.size());
  std::ranges::transform(errors, choice.begin(), [](double error) { return error <= tolerated_error; });
  if (world.is_root()) report_choice(model.setup(), errors, choice);
  return choice;
}

double int8_share_of(const ModelSetup& model, std::span<const uint8_t> choice) {
  int64_t chosen = 0;
  for_each_entry(model, [&](int layer, Product product, Direction direction) {
    chosen += choice[entry_of(layer, product, direction)] * model.inputs(product) * model.outputs(product);
  });
  return static_cast<double>(chosen) / static_cast<double>(2 * model.frozen_per_layer() * model.spec.layers);
}

}  // namespace pptrain
