#include "norm.hpp"

#include "cpu_backend.hpp"

namespace pptrain::cpu {

void CpuBackend::normalize(const Tensor& input, const Norm& norm, const MatmulInput& output) {
  for_each_row(input.rows,
               [&](int64_t row) { NormedRow(row_of(input, row), norm).forward(row_of(output.values, row)); });
}

void CpuBackend::normalize_backward(const Tensor& input, const Norm& norm, const Tensor& output_gradient,
                                    const MatmulInput& input_gradient, Write write) {
  for_each_row(input.rows, [&](int64_t row) {
    NormedRow(row_of(input, row), norm)
        .backward(row_of(output_gradient, row), row_of(input_gradient.values, row), write);
  });
}

void CpuBackend::folded_norm_backward(const MatmulInput& /*input*/, const Epilogue& /*output_gradient*/,
                                      const MatmulInput& /*input_gradient*/) {
  broken_promise("no folded norm in fp32");
}

}  // namespace pptrain::cpu
