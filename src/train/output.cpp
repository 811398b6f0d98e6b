#include "output.hpp"

#include "pptrain/core/error.hpp"
#include "pptrain/diagnose/device.hpp"

namespace pptrain {

Output::Output(fs::path folder) : folder_(std::move(folder)) {
  check_output_folder(folder_, 0);
  std::error_code error;
  fs::create_directories(folder_, error);
  if (error) refuse("output_dir: cannot make {}: {}. Choose another folder", folder_.string(), error.message());
  if (!claim_.emplace(folder_ / ".lock", File::Mode::append).try_lock()) {
    refuse("output_dir: another job is running in {}. Wait for it, or choose another folder", folder_.string());
  }
  if (fs::exists(adapter_folder())) {
    refuse("output_dir: {} holds the adapter of an earlier run. Choose another folder, or move that one away",
           folder_.string());
  }
}

void Output::require_room_for(const std::vector<AdapterTensor>& adapter) const {
  int64_t bytes = 32 * mebibyte;  // for the tokenizer and the metrics
  for (const AdapterTensor& tensor : adapter) bytes += tensor.shape.rows * tensor.shape.columns * size_of(DType::f32);
  check_output_folder(folder_, bytes);
}

void Output::start(int64_t steps) {
  const fs::path path = folder_ / "metrics.jsonl";
  for (int attempt = 1; fs::exists(path); ++attempt) {
    const fs::path kept = folder_ / fmt::format("metrics.{}.jsonl", attempt);
    if (fs::exists(kept)) continue;
    rename_durably(path, kept);
    log("The metrics of an unfinished run are now in {}", kept.string());
  }
  metrics_.emplace(path, File::Mode::append);
  steps_ = steps;
}

void Output::record(const StepResult& result) {
  metrics_->write(
      fmt::format(R"({{"step": {}, "loss": {}, "grad_norm": {}, "learning_rate": {}, "tokens": {}, "seconds": {:.6f}}})"
                  "\n",
                  result.step, result.loss, result.gradient_norm, result.learning_rate, result.tokens, result.seconds));
  tokens_ += result.tokens;
  seconds_ += result.seconds;
  bar_->update(result.step, fmt::format("step {}/{}  loss {:.4f}  {:.0f} tokens/s", result.step, steps_, result.loss,
                                        static_cast<double>(result.tokens) / result.seconds));
}

void Output::record_evaluation(int64_t step, double loss) {
  metrics_->write(fmt::format("{{\"step\": {}, \"eval_loss\": {}}}\n", step, loss));
  log("Evaluation loss at step {}: {:.4f}", step, loss);
}

void Output::finish() {
  bar_.reset();
  metrics_->sync();
  log("Trained on {} tokens in {}, at {:.0f} tokens/s. The adapter is in {}", tokens_, format_duration(seconds_),
      static_cast<double>(tokens_) / seconds_, adapter_folder().string());
}

}  // namespace pptrain
