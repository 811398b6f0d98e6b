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

/// One rank's part of the pipeline. It takes all its device memory when it is built, and no result depends on an
/// earlier call except through its weights, its adapter and its cache. All ranks make each call that runs
/// micro-batches.
class Stage {
 public:
  Stage(ModelSetup model, const Layout& layout, int rank, Backend& backend, Transport& transport);
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

  /// Reads the frozen weights. The adapter is zero until it is written.
  void load(WeightSource& source);
  const Adapter& adapter() const { return memory_.adapter; }
  /// After the adapter's parameters were written.
  void refresh_adapter();
  /// The same for a new adapter, which first takes DoRA's magnitudes from the weights.
  void start_adapter();

  /// Adds the gradient of the targets' losses times `target_weight`, and sums that over the replicas.
  /// `next_step` is called while the device still works. It gives the micro-batches that are likely to follow, so that
  /// the first one's embedding is on the device before this step ends.
  StageTotals train(std::span<const MicroBatch> micro_batches, const PassOptions& options, float target_weight,
                    const NextStep& next_step = nullptr);
  void discard_gradient() { backend_.zero(adapter().parameters().gradient()); }
  void update(const OptimizerSteps& steps);
  /// The relative error in int8 of each of this rank's matmuls, indexed like an Int8Choice.
  std::vector<double> calibrate_int8(std::span<const MicroBatch> micro_batches, float target_weight);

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
  StageTotals collect_totals();
  void add_gradient_squares();
  /// DoRA's gains follow from the frozen weights.
  void for_each_dora_linear(const std::function<void(const Linear&)>& visit);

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

  void warm_up();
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
