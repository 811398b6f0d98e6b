#pragma once

#include "pptrain/comm/transport.hpp"
#include "pptrain/data/micro_batch.hpp"
#include "pptrain/model/embedding.hpp"
#include "pptrain/pipeline/stage_memory.hpp"
#include "pptrain/schedule/schedule.hpp"

namespace pptrain {

/// This rank's share of sums that run over the whole job.
struct StageTotals {
  double loss = 0;
  double gradient_squares = 0;
  bool abandoned = false;  ///< a stop was requested, so that the sums and the gradient mean nothing
};

/// A pass, from the arrival of its input to its end.
struct TimedAction {
  Action action;
  Timestamp begin;
  Timestamp end;
};

/// One rank's part of the pipeline. It takes all its device memory when it is built.
class Stage {
 public:
  Stage(const ModelSetup& model, const Layout& layout, int rank, Backend& backend, Transport& transport);

  /// Reads the frozen weights. The adapter is zero until it is written.
  void load(WeightSource& source);
  const AdapterStore& adapters() const { return memory_.adapters; }

  /// The relative error in 8 bits of each of this rank's products, listed as in eight_bit.hpp.
  std::vector<double> measure_8_bit_errors(std::span<const MicroBatch> micro_batches, float target_weight);
  /// Until then, all products of the training run in 8 bits if the layout has room for that.
  void choose_8_bit_products(std::vector<uint8_t> choice) { in_8_bits_ = std::move(choice); }

  /// Adds the gradient of the targets' losses times `target_weight`, and sums that over the replicas.
  StageTotals train(std::span<const MicroBatch> micro_batches, float target_weight);
  void discard_gradient() { backend_.zero(memory_.adapters.gradient()); }
  /// With exact products, as whoever uses the adapter will run it.
  StageTotals evaluate(std::span<const MicroBatch> micro_batches);
  void update(const AdamWStep& step) { memory_.adapters.update(backend_, step, shuttles_); }
  /// Passes are noted in `timeline` until it is null again.
  void record_into(std::vector<TimedAction>* timeline) { timeline_ = timeline; }

 private:
  /// Mailboxes that micro-batches take in turn.
  class Ring {
   public:
    Ring(Transport& transport, std::span<const Tensor> buffers);
    Mailbox& operator[](int micro_batch) const { return *mailboxes_[micro_batch % mailboxes_.size()]; }
    void acquire_all() const;

   private:
    std::vector<std::unique_ptr<Mailbox>> mailboxes_;
  };
  struct Range {
    const RangeMemory& memory;
    Ring inputs;
    Ring outputs;
    Ring gradients;
  };
  struct Work {
    const Range& range;
    const MicroBatch& tokens;
    int number;
    std::optional<float> target_weight;  ///< set in training

    const Slot& slot() const { return range.memory.slots[number % range.memory.slots.size()]; }
    Tensor in(const Ring& ring) const { return ring[number].buffer().top(tokens.rows()); }
  };

  bool ends_model(const Range& range) const { return range.memory.index + 1 == std::ssize(layout_.ranges); }
  void run(const Schedule& schedule, std::span<const MicroBatch> micro_batches, std::optional<float> target_weight);
  void perform(const Action& action, const Work& work);
  void compute(const Action& action, const Work& work);
  Pass pass_of(const Work& work);
  bool is_offloaded(const Work& work, size_t layer) const;
  /// On the device. One past the last layer is the range's output.
  Tensor input_of(const Work& work, size_t layer) const;
  void forward(const Work& work, size_t layers);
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
  Shuttles shuttles_;
  std::map<int, Range> ranges_;
  std::optional<Embedding> embedding_;
  std::vector<uint8_t> in_8_bits_;
  std::vector<double> errors_;  ///< while they are measured
  std::vector<TimedAction>* timeline_ = nullptr;
};

}  // namespace pptrain
