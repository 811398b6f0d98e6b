#include "int8_calibration.hpp"

#include "pptrain/base/log.hpp"

namespace pptrain {
namespace {

constexpr double tolerated_error = 0.04;

template <class Visit>
void for_each_entry(const TensorTable& tensors, const Visit& visit) {
  for (size_t matmul = 0; matmul < tensors.matmuls().size(); ++matmul) {
    for (const Direction direction : {Direction::forward, Direction::backward})
      visit(tensors.matmuls()[matmul], direction, int8_entry(matmul, direction));
  }
}

std::string head_text(const TensorTable& tensors, const std::vector<double>& errors, const Int8Choice& choice) {
  if (choice.size() < errors.size()) return "The head is exact, as its int8 codes would take too much memory";
  const auto text = [&](Direction direction) {
    const size_t entry = int8_entry(head_matmul(tensors), direction);
    return fmt::format("{} ({:.1f}%)", choice[entry] != 0 ? "in int8" : "exact", 100 * errors[entry]);
  };
  return fmt::format("The head is {} forward and {} backward", text(Direction::forward), text(Direction::backward));
}

void report_choice(const TensorTable& tensors, std::vector<double> errors, const Int8Choice& choice) {
  std::vector<std::string> excluded;
  for_each_entry(tensors, [&](const MatmulSpec& matmul, Direction direction, size_t entry) {
    if (choice[entry] != 0) return;
    excluded.push_back(fmt::format("layer {} {} {} ({:.1f}%)", matmul.layer, matmul.label,
                                   direction == Direction::forward ? "forward" : "backward", 100 * errors[entry]));
  });
  constexpr size_t most_named = 8;
  const std::string head = head_text(tensors, errors, choice);
  errors.resize(2 * head_matmul(tensors));
  std::ranges::sort(errors);
  log("Matmuls: {:.1f}% of the frozen weights run in int8; the median error is {:.1f}%{}{}. {}",
      100 * int8_share_of(tensors, choice), 100 * errors[errors.size() / 2],
      excluded.empty() ? "" : ". Left exact: ", list_some(excluded, most_named, ", "), head);
}

/// As many of the first batch's examples as fit one micro-batch in every layout.
Examples calibration_examples(const Examples& first_batch, int64_t longest_example) {
  Examples chosen;
  for (int64_t i = 0; i < first_batch.size(); ++i) {
    if (std::ssize(chosen.tokens) + first_batch[i].length() <= longest_example) chosen.add(first_batch[i]);
  }
  return chosen;
}

}  // namespace

Int8Choice choose_int8_matmuls(const World& world, LoadedModel& model, const Examples& first_batch,
                               int64_t longest_example) {
  constexpr float target_weight = 16;    // within fp16's range; the errors are relative
  Layout in_one_piece = model.layout();  // so that every layout measures the same
  in_one_piece.replicas = in_one_piece.chunks = 1;
  in_one_piece.micro_batch_tokens = in_one_piece.token_capacity;
  const auto sample = pack(calibration_examples(first_batch, longest_example), in_one_piece, model.replica(), {});
  std::vector<double> errors = model.stage().calibrate_int8(sample, target_weight, model.index());
  world.sum(errors);  // one rank has measured each
  Int8Choice choice(errors.size());
  std::ranges::transform(errors, choice.begin(), [](double error) { return error <= tolerated_error; });
  const TensorTable& tensors = model.setup().spec.tensors;
  if (!model.layout().int8_head) choice.resize(2 * head_matmul(tensors));
  if (world.is_root()) report_choice(tensors, errors, choice);
  return choice;
}

double int8_share_of(const TensorTable& tensors, const Int8Choice& choice) {
  int64_t chosen = 0;
  int64_t all = 0;
  for_each_entry(tensors, [&](const MatmulSpec& matmul, Direction /*direction*/, size_t entry) {
    chosen += choice[entry] * matmul.inputs * matmul.outputs;
    all += matmul.inputs * matmul.outputs;
  });
  return static_cast<double>(chosen) / static_cast<double>(all);
}

}  // namespace pptrain
