#include "saver.hpp"

#include "pptrain/core/activity.hpp"
#include "pptrain/core/error.hpp"
#include "pptrain/core/log.hpp"
#include "pptrain/core/stop.hpp"
#include "pptrain/core/system.hpp"

namespace pptrain {

Saver::Saver(const fs::path& output_dir, const CheckpointFolder& folder, ModelFiles& files,
             std::optional<std::string> chat_template, const ModelSetup& model,
             std::unique_ptr<CheckpointReader> latest)
    : output_dir_(output_dir),
      folder_(folder),
      files_(files),
      chat_template_(std::move(chat_template)),
      model_(model),
      latest_(std::move(latest)) {
  if (!latest_) return;
  job_ = std::async(std::launch::async, [this] {
    folder_.remove_old();
    export_adapters();
  });
}

bool Saver::is_busy() {
  if (job_.valid() && job_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) job_.get();
  return job_.valid();
}

void Saver::wait_for(const std::function<bool()>& done) {
  uint64_t seen = work_done_;
  wait_until([&] {
    if (const uint64_t now = work_done_; std::exchange(seen, now) != now) note_progress();
    return !is_busy() || done();
  });
}

void Saver::wait() {
  note_progress("waiting for a checkpoint to be written or copied");
  wait_for([] { return false; });
}

void Saver::begin(RunRecord record) {
  note_progress("waiting for the checkpoint before to be written or copied");
  wait_for([&] {
    copy_is_outdated_ = stop_requested();  // the time that is left belongs to the newer checkpoint
    return false;
  });
  copy_is_outdated_ = false;
  room_bytes_ = available_host_bytes() / 2;
  job_ = std::async(std::launch::async, [this, saved = std::move(record)] {
    write(saved);
    folder_.remove_old();
    export_adapters();
    copy_away();
  });
}

void Saver::add(std::vector<float> values) {
  wait_for([&] { return queued_bytes_ <= std::max<int64_t>(room_bytes_, 0); });
  queued_bytes_ += std::ssize(values) * size_of(DType::f32);
  const std::lock_guard lock(mutex_);
  queue_.push_back(std::move(values));
  arrival_.notify_one();
}

std::vector<float> Saver::take() {
  std::unique_lock lock(mutex_);
  arrival_.wait(lock, [&] { return !queue_.empty(); });
  std::vector<float> values = std::move(queue_.front());
  queue_.pop_front();
  queued_bytes_ -= std::ssize(values) * size_of(DType::f32);
  return values;
}

void Saver::write(const RunRecord& record) {
  const fs::path path = folder_.path_for(record.progress.step);
  CheckpointWriter writer(path, record);
  const auto add_all = [&](StatePart part) {
    for (const AdapterTensor& tensor : adapter_tensors(model_.spec, model_.adapter)) {
      writer.add(part, tensor.shape, part == StatePart::best_weights ? latest_->read(part, tensor.shape) : take());
      ++work_done_;
    }
  };
  for (const StatePart part : trained_parts) add_all(part);
  // Each new best is saved at once, so the checkpoint before always has it.
  if (record.progress.has_earlier_best()) add_all(StatePart::best_weights);
  latest_.reset();
  writer.commit();
  latest_ = std::make_unique<CheckpointReader>(path);
  copied_ = false;
}

void Saver::export_adapter(const char* name, StatePart part, int64_t step) {
  write_adapter(output_dir_ / name, files_, chat_template_, model_.spec, model_.adapter, step,
                [&](const AdapterTensor& tensor) {
                  ++work_done_;
                  return latest_->read(part, tensor.shape);
                });
}

void Saver::export_adapters() {
  const Progress& progress = latest_->record().progress;
  export_adapter("adapter", StatePart::weights, progress.step);
  if (progress.best_step > 0) export_adapter("best_adapter", StatePart::best_weights, progress.best_step);
}

void Saver::copy_away() {
  const auto failure = folder_.copy_away(latest_->path(), [&] {
    ++work_done_;
    return !copy_is_outdated_;
  });
  copied_ = !failure;
  if (failure && !copy_is_outdated_) log("pptrain: warning: {}", *failure);
}

void Saver::finish() {
  wait();
  if (!latest_ || copied_) return;
  job_ = std::async(std::launch::async, [this] { copy_away(); });
  wait();
  if (copied_) return;
  fail("{} could not be copied off the machine. Repair checkpoint.copy_command, and run the same command again",
       latest_->path().string());
}

}  // namespace pptrain
