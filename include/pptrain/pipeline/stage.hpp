#pragma once

#include <variant>

#include "pptrain/comm/transport.hpp"
#include "pptrain/data/micro_batch.hpp"
#include "pptrain/model/embedding.hpp"
#include "pptrain/pipeline/continuation.hpp"
#include "pptrain/pipeline/stage_memory.hpp"
#include "pptrain/schedule/schedule.hpp"

namespace pptrain {

/// This rank's share of sums that run over the whole job.
struct StageTotals {
  double loss = 0;
  double gradient_squares = 0;
  bool abandoned = false;  ///< a stop was requested, so that the sums and the gradient mean nothing
};

struct DecodedBatch;
struct DrawSettings;

using NextStep = std::function<std::span<const MicroBatch>()>;

/// A micro-batch of a sweep, and how it is trained.
struct TrainedMicroBatch {
  const MicroBatch& tokens;
  PassOptions options;
  float target_weight;
};

/// One rank's part of the pipeline. It takes all its device memory when it is built, and no result depends on an
/// earlier call except through its weights, its adapter and its cache. All ranks make each call that runs
/// micro-batches. An `index` names one of ModelSetup::adapters().
class Stage {
 public:
  Stage(ModelSetup model, const Layout& layout, int rank, Backend& backend, Transport& transport);
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

  /// Reads the frozen weights. The adapter is zero until it is written.
  void load(WeightSource& source);
  const Adapter& adapter(size_t index = 0) const { return memory_.adapters[index]; }
  /// After the adapter's parameters were written.
  void refresh_adapter(size_t index = 0);
  /// The same for a new adapter, which first takes DoRA's magnitudes from the weights.
  void start_adapter(size_t index = 0);

  /// Adds the gradient of the targets' losses times `target_weight`, and sums that over the replicas.
  /// `next_step` is called while the device still works. It gives the micro-batches that are likely to follow, so that
  /// the first one's embedding is on the device before this step ends.
  StageTotals train(std::span<const MicroBatch> micro_batches, const PassOptions& options, float target_weight,
                    const NextStep& next_step = nullptr);
  /// Runs a part of a SweepSchedule, and may leave micro-batches under way. Until they have left, no other call may run
  /// any, nor change their adapters.
  void train_part(const Schedule& part, const std::function<TrainedMicroBatch(int)>& micro_batch);
  /// The rest of `train`, once that adapter's step has left the pipeline.
  StageTotals end_step(size_t index);
  void discard_gradient(size_t index = 0) { backend_.zero(adapter(index).parameters().gradient()); }
  void update(const OptimizerSteps& steps, size_t index = 0);
  /// The relative error in int8 of each of this rank's matmuls, indexed like an Int8Choice.
  std::vector<double> calibrate_int8(std::span<const MicroBatch> micro_batches, float target_weight, size_t index = 0);

  // These run forward only, and return this rank's share.
  double evaluate(std::span<const MicroBatch> micro_batches, const PassOptions& options);
  /// The summed loss of each of the batch's examples.
  std::vector<double> score(std::span<const MicroBatch> micro_batches, int64_t examples, const PassOptions& options);

  /// Runs one pass of a layout that has a cache. Only the last stage waits for the device, and returns each sequence's
  /// next token. `turn` counts the passes, and the sequences that are cached come last.
  std::vector<int32_t> decode(int turn, std::span<const Continuation> sequences, const DrawSettings& settings,
                              const PassOptions& options);
  /// Waits for the last passes to leave.
  void finish_decoding();

  /// Of one micro-batch through this stage's layers and head, forward and backward.
  Costs cost(const CostBasis& basis, bool with_recomputation) const;

 private:
  /// Send or receive buffers that micro-batches take in turn.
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

  // What a run of a schedule is for.
  struct Training {
    float target_weight;
    std::span<double> int8_errors{};  ///< if they are to be measured
  };
  struct Scoring {
    std::span<double> example_losses{};  ///< if they are wanted besides their sum
  };
  using Decoding = const DecodedBatch*;
  struct Task {
    PassOptions options;
    std::variant<Training, Scoring, Decoding> goal;
  };

  /// One micro-batch in one range.
  struct Work {
    const Range& range;
    const MicroBatch& tokens;
    int number;
    const Task& task;

    int slot_index() const { return number % static_cast<int>(range.memory.slots.size()); }
    const Slot& slot() const { return range.memory.slots[slot_index()]; }
    Tensor in(const Ring& ring) const { return ring[number].buffer().top(tokens.rows()); }
  };

  bool ends_model(const Range& range) const { return range.memory.index + 1 == std::ssize(layout_.ranges); }
  void run(std::span<const MicroBatch> micro_batches, const Task& task);
  void perform(const Action& action, const Work& work);
  void compute(const Action& action, const Work& work);
  void run_actions(const Schedule& schedule, const std::function<void(const Action&)>& run_one);
  /// Passes without an adapter borrow the first one's.
  Tensor totals_of(const Adapter* applied) const {
    return memory_.scratch.totals.row_range(applied ? static_cast<int64_t>(applied->index()) : 0, 1);
  }
  StageTotals collect_totals(const Adapter* applied);
  void add_gradient_squares(const Adapter& trained);
  /// DoRA's gains follow from the frozen weights.
  void for_each_dora_linear(size_t index, const std::function<void(const Linear&)>& visit);

  Pass pass_of(const Work& work);
  static bool is_offloaded(const Work& work, size_t layer);
  /// On the device. One past the last layer is the range's output.
  Tensor input_of(const Work& work, size_t layer) const;
  void embed_early(std::span<const MicroBatch> micro_batches);
  void start_forward(const Work& work, const Pass& pass);
  void forward(const Work& work);
  void run_head(const Work& work);
  void draw_tokens(const Pass& pass, const DecodedBatch& batch, const Tensor& hidden);
  void backward(const Work& work);

  void warm_up(const Adapter& trained);
  void warm_up_decoding();
  void warm_up(const MicroBatch& blank, const Task& task);
  void warm_up(const Work& work, const DecoderLayer& layer);

  ModelSetup model_;
  Layout layout_;
  int rank_;
  Backend& backend_;
  Transport& transport_;
  std::vector<DeviceMemory> allocations_;
  Arenas arenas_;
  StageMemory memory_;
  CopyStreams copy_streams_;
  WeightStream weight_stream_;
  std::map<int, Range> ranges_;
  std::optional<Embedding> embedding_;
  std::vector<int32_t> embedded_tokens_;  ///< that the first input buffer already holds
};

}  // namespace pptrain
