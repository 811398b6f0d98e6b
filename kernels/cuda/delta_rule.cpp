#include "delta_rule.hpp"

#include "decoding.hpp"
#include "pptrain/base/expect.hpp"

namespace pptrain::cuda {
namespace {

class CudaDeltaRule final : public DeltaRuleOperations {
 public:
  explicit CudaDeltaRule(const CudaBackend& backend) : stream_(backend.stream()), decoding_(backend) {}

  void forward(const DeltaRule& rule, bool has_backward) override {
    expect_kernels(rule);
    delta::convolve(stream_, rule);
    delta::find_factors(stream_, rule);
    delta::scan_forward(stream_, rule, has_backward);
    delta::gate_heads(stream_, rule);
  }

  void backward(const DeltaRule& rule, const DeltaRuleGradients& gradients) override {
    delta::gate_heads_backward(stream_, rule, gradients);
    delta::scan_backward(stream_, rule, gradients);
    delta::find_chunk_gradients(stream_, rule, gradients);
    delta::convolve_backward(stream_, rule, gradients);
  }

  void decode(const DeltaRule& rule, const DecodedRows& rows, const DeltaRuleCache& cache) override {
    expect_kernels(rule);
    delta::continue_sequences(stream_, rule, rows, cache);
    decoding_.store(rule.qkvz.column_range(0, rule.shape.qkv_width()), rows, cache.inputs);
    delta::gate_heads(stream_, rule);
  }

 private:
  static void expect_kernels(const DeltaRule& rule) {
    expect(rule.shape.has_gpu_kernels() && rule.qkvz.type == DType::bf16, "a delta rule that has kernels");
  }

  cudaStream_t stream_;
  CudaDecoding decoding_;
};

}  // namespace

std::unique_ptr<DeltaRuleOperations> CudaBackend::delta_rule() { return std::make_unique<CudaDeltaRule>(*this); }

}  // namespace pptrain::cuda
