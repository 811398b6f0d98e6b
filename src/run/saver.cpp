#include "pptrain/run/saver.hpp"

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/base/stop.hpp"
#include "pptrain/base/system.hpp"

namespace pptrain {
namespace {

/// How many bytes may wait to be written. Training goes on sooner the more there are, but the state of adapted experts
/// is many gigabytes, which the planner has not left room for.
int64_t queue_room_for(const std::vector<AdapterTensor>& tensors) {
  int64_t largest = 0;
  for (const AdapterTensor& tensor : tensors) {
    if (tensor.experts > 0) largest = std::max(largest, tensor.shape.rows * tensor.shape.columns * size_of(DType::f32));
  }
  return std::min(available_host_bytes() / 2, largest > 0 ? largest : INT64_MAX);
}

}  // namespace

Saver::Saver(const fs::path& output_dir, const CheckpointFolder& folder, std::vector<AdapterTensor> tensors,
             FileTexts companions, std::unique_ptr<CheckpointReader> latest)
    : folder_(folder),
      tensors_(std::move(tensors)),
      companions_(std::move(companions)),
      adapters_{{{output_dir / adapter_folder_names[0], StatePart::weights, tensors_, companions_},
                 {output_dir / adapter_folder_names[1], StatePart::best_weights, tensors_, companions_}}},
      latest_(std::move(latest)) {
  if (!latest_) return;
  for (AdapterFolder& adapter : adapters_) adapter.inspect(folder_, *latest_);
  job_ = std::async(std::launch::async, [this] {
    export_adapters();
    folder_.remove_old();
  });
}

bool Saver::is_busy() {
  if (job_.valid() && job_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) job_.get();
  return job_.valid();
}

void Saver::wait_for(const std::function<bool()>& done) {
  uint64_t seen = work_done_;
  const Stopwatch clock;
  std::optional<bool> announced;  // with or without a signal
  wait_until([&] {
    const int64_t copied_step = step_in_copy_;
    if (copied_step > 0 && !copy_is_outdated_ && clock.seconds() > (stop_requested() ? 0.5 : 10) &&
        std::exchange(announced, stop_requested()) != stop_requested()) {
      log("Step {} is saved on this machine. Waiting for checkpoint.copy_command to copy it{}", copied_step,
          stop_requested() ? "; a second signal ends the wait" : "");
    }
    if (const uint64_t now = work_done_; std::exchange(seen, now) != now) note_progress();
    return !is_busy() || done();
  });
}

void Saver::wait() {
  note_progress("waiting for a checkpoint to be written or copied");
  wait_for([] { return false; });
}

void Saver::wait_for_disk() {
  note_progress("waiting for a checkpoint to be written");
  wait_for([&] { return step_in_copy_ > 0; });
}

void Saver::begin(RunRecord record, bool keep_old) {
  note_progress("waiting for the checkpoint before to be written or copied");
  wait_for([&] {
    copy_is_outdated_ = stop_requested();  // the time that is left belongs to the newer checkpoint
    return false;
  });
  copy_is_outdated_ = false;
  room_bytes_ = queue_room_for(tensors_);
  job_ = std::async(std::launch::async, [this, keep_old, saved = std::move(record)] {
    write(saved);
    export_adapters();
    // Only now: until the adapters are refreshed, a resume needs the previous checkpoint to recognize them as its own.
    if (!keep_old) folder_.remove_old();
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
    for (const AdapterTensor& tensor : tensors_) {
      writer.add(part, tensor.shape, part == StatePart::best_weights ? latest_->read(part, tensor.shape) : take());
      ++work_done_;
    }
  };
  for (const StatePart part : trained_parts) add_all(part);
  // Each new best is saved at once, so the previous checkpoint always has it.
  if (record.progress.has_earlier_best()) add_all(StatePart::best_weights);
  latest_.reset();
  writer.commit();
  latest_ = std::make_unique<CheckpointReader>(path);
  copied_ = false;
}

void Saver::export_adapters() {
  for (AdapterFolder& adapter : adapters_) adapter.show(*latest_, [&] { ++work_done_; });
}

void Saver::copy_away() {
  if (!folder_.copies_away()) return;
  const auto is_wanted = [&] { return !copy_is_outdated_ && stop_request() != StopRequest::skip_copy; };
  step_in_copy_ = latest_->record().progress.step;
  const auto failure = folder_.copy_away(latest_->path(), [&] {
    ++work_done_;
    return is_wanted();
  });
  step_in_copy_ = 0;
  copied_ = !failure;
  if (failure && is_wanted()) log("pptrain: warning: {}", *failure);
}

void Saver::finish() {
  wait();
  const auto lacks_copy = [&] { return folder_.copies_away() && latest_ && !copied_; };
  if (lacks_copy() && stop_request() != StopRequest::skip_copy) {
    job_ = std::async(std::launch::async, [this] { copy_away(); });
    wait();
  }
  if (!lacks_copy()) return;
  if (stop_request() == StopRequest::skip_copy) {
    throw Stopped(fmt::format("{} is saved, but only on this machine. The same command continues, and copies it",
                              latest_->path().string()));
  }
  fail("{} could not be copied off the machine. Repair checkpoint.copy_command, and run the same command again",
       latest_->path().string());
}

}  // namespace pptrain
