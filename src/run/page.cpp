#include "page.hpp"

#include "pptrain/base/json.hpp"

namespace pptrain {

std::vector<Point> points_of(std::string_view row) {
  const Json fields = Json::parse(row);
  std::vector<Point> points;
  const auto plot = [&](const std::string& tag, double value) {
    points.push_back({tag, fields.at("step").get<int64_t>(), value});
  };
  for (const std::string name : {"loss", "grad_norm", "learning_rate", "epoch", "reward_accuracy", "reward_margin",
                                 "chosen_logp", "rejected_logp"}) {
    if (fields.contains(name)) plot("train/" + name, fields.at(name));
    if (fields.contains("eval_" + name)) plot("eval/" + name, fields.at("eval_" + name));
  }
  if (fields.contains("tokens"))
    plot("train/tokens_per_second", fields.at("tokens").get<double>() / fields.at("seconds").get<double>());
  for (const auto& [set, loss] : field(fields, "eval_losses").items()) plot("eval/loss of " + set, loss);
  return points;
}

void replace_page(const fs::path& page, const std::string& text) {
  // Not synced, since it is made again from the rows, and the training waits for it.
  const TemporaryPath partial(partial_name_of(page));
  File(partial.get(), File::Mode::replace).write(text);
  std::error_code error;
  fs::rename(partial.get(), page, error);
  if (error) fail_writing(page, error.message());
}

void require_own_file(const fs::path& file, std::string_view start) {
  const std::string text = fs::exists(file) ? read_file(file) : "";
  if (text.starts_with(start) || start.starts_with(text)) return;
  refuse("output_dir: {} is not pptrain's, and the run would overwrite it. Choose another folder, or move it away",
         file.string());
}

}  // namespace pptrain
