#include "cpu_backend.hpp"
#include "rows.hpp"

namespace pptrain::cpu {

void CpuBackend::accumulate(const Tensor& values, Summand summand, const Tensor& total) {
  // One thread, so that the order of the sum does not depend on the number of threads.
  const Row row = row_of(values, 0);
  *total.row<double>() += summand == Summand::squares ? row.cast<double>().square().sum() : row.cast<double>().sum();
}

void CpuBackend::update(const TrainedState& state, const AdamWStep& step) {
  auto* master = state.master.row<float>();
  auto* gradient = state.gradient.row<float>();
  auto* working = state.working.row<float>();
  auto* mean = state.mean.row<float>();
  auto* variance = state.variance.row<float>();
#pragma omp parallel for simd schedule(static)
  for (int64_t i = 0; i < state.master.columns; ++i) {
    step.apply(gradient[i], master[i], mean[i], variance[i]);
    working[i] = master[i];
    gradient[i] = 0;
  }
}

}  // namespace pptrain::cpu
