#pragma once

#include "pptrain/comm/transport.hpp"
#include "pptrain/data/micro_batch.hpp"
#include "pptrain/model/embedding.hpp"
#include "pptrain/pipeline/stage_memory.hpp"
#include "pptrain/pipeline/timed_pass.hpp"
#include "pptrain/schedule/schedule.hpp"

namespace pptrain {

/// This rank's share of sums that run over the whole job.
struct StageTotals {
  double loss = 0;
  double gradient_squares = 0;
  bool abandoned = false;  ///< a stop was requested, so that the sums and the gradient mean nothing
};

/// Tokens that follow those that the layers have cached.
struct Continuation {
  std::span<const int32_t> tokens;
  int64_t first_position = 0;
  int64_t known_tokens = 0;  ///< of the whole sequence; decides LongRoPE's frequencies
  bool adapted = true;
};

/// One rank's part of the pipeline. It takes all its device memory when it is built.
class Stage {
 public:
  Stage(const ModelSetup& model, const Layout& layout, int rank, Backend& backend, Transport& transport);

  /// Reads the frozen weights. The adapter is zero until it is written.
  void load(WeightSource& source);
  const AdapterStore& adapters() const { return memory_.adapters; }

  /// The relative error in 8 bits of each of this rank's products, listed as in int8_matmul.hpp.
  std::vector<double> measure_8_bit_errors(std::span<const MicroBatch> micro_batches, float target_weight);
  /// Until then, all products of the training run in 8 bits if the layout has room for that.
  void choose_8_bit_products(std::vector<uint8_t> choice) { int8_choice_ = std::move(choice); }

  /// Adds the gradient of the targets' losses times `target_weight`, and sums that over the replicas.
  StageTotals train(std::span<const MicroBatch> micro_batches, float target_weight);
  void discard_gradient() { backend_.zero(memory_.adapters.gradient()); }
  void update(const AdamWStep& for_a, const AdamWStep& for_others);
  /// After the adapter was written. A new one first takes DoRA's magnitudes from the weights.
  void adopt_adapter(bool is_new);

  // These run forward only, and return this rank's share.
  double evaluate(std::span<const MicroBatch> micro_batches, PassKind kind);
  /// The summed loss of each of the batch's examples.
  std::vector<double> score(std::span<const MicroBatch> micro_batches, int64_t examples, PassKind kind);
  /// The next token's logits, on the last stage. The layout must have a cache.
  std::vector<float> predict(const Continuation& continuation);

  /// Runs `step`, and returns its passes, timed from now.
  std::vector<TimedPass> time_passes(const std::function<void()>& step);

 private:
  struct TimedAction {
    Action action;
    Timestamp begin;
    Timestamp end;
  };

  /// Mailboxes that micro-batches take in turn.
  class Ring {
   public:
    Ring(Transport& transport, std::span<const Tensor> buffers);
    TransferBuffer& operator[](int micro_batch) const { return *buffers_[micro_batch % buffers_.size()]; }
    void acquire_all() const;

   private:
    std::vector<std::unique_ptr<TransferBuffer>> buffers_;
  };
  struct Range {
    const RangeMemory& memory;
    Ring inputs;
    Ring outputs;
    Ring gradients;
  };
  /// What a run of a schedule is for.
  struct Task {
    PassKind kind;
    std::optional<float> target_weight{};  ///< if there is a backward pass
    std::span<double> example_losses{};    ///< to add to, if set
    const Continuation* continuation = nullptr;
  };
  struct Work {
    const Range& range;
    const MicroBatch& tokens;
    int number;
    const Task& task;

    const Slot& slot() const { return range.memory.slots[number % range.memory.slots.size()]; }
    Tensor in(const Ring& ring) const { return ring[number].buffer().top(tokens.rows()); }
  };

  bool ends_model(const Range& range) const { return range.memory.index + 1 == std::ssize(layout_.ranges); }
  void run(const Schedule& schedule, std::span<const MicroBatch> micro_batches, const Task& task);
  void run_forward_only(std::span<const MicroBatch> micro_batches, const Task& task);
  void perform(const Action& action, const Work& work);
  void compute(const Action& action, const Work& work);
  Pass pass_of(const Work& work);
  std::vector<int32_t> rope_rows_of(const Work& work) const;
  int64_t positions() const { return std::max(layout_.token_capacity, layout_.cache_tokens); }
  void for_each_linear(const std::function<void(const Linear&)>& visit) const;
  bool is_offloaded(const Work& work, size_t layer) const;
  /// On the device. One past the last layer is the range's output.
  Tensor input_of(const Work& work, size_t layer) const;
  void forward(const Work& work, size_t layers);
  void run_head(const Work& work);
  void backward(const Work& work, size_t layers);
  void run_every_shape();
  StageTotals collect_totals();

  ModelSetup model_;
  Layout layout_;
  int rank_;
  Backend& backend_;
  Transport& transport_;
  std::vector<DeviceMemory> blocks_;
  Arenas arenas_;
  StageMemory memory_;
  CopyStreams copy_streams_;
  std::map<int, Range> ranges_;
  std::optional<Embedding> embedding_;
  std::vector<uint8_t> int8_choice_;
  std::vector<float> logits_;
  std::vector<double> errors_;  ///< while they are measured
  std::optional<std::vector<TimedAction>> timeline_;
};

}  // namespace pptrain
