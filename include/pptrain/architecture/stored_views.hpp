#pragma once

// Stored matrices that are put together or rearranged as they are read. Several threads may read one at once.

#include "pptrain/architecture/layer_spec.hpp"
#include "pptrain/formats/safetensors.hpp"

namespace pptrain {

using RowReader = std::function<void(int64_t first_row, int64_t count, std::span<std::byte> rows)>;
/// A matrix whose source gives only whole rows.
StoredMatrix matrix_of_rows(DType type, int64_t rows, int64_t columns, RowReader read_rows);

/// One below the other. All have the same type and shape.
StoredMatrix stacked(std::vector<StoredMatrix> parts);
/// With further rows, up to `rows`. Each is the mean of some that are spread evenly over `stored`, which it reads at
/// once.
StoredMatrix with_mean_rows(StoredMatrix stored, int64_t rows);
/// Each group of `outputs` rows in the device's order.
StoredMatrix reordered(StoredMatrix stored, RowOrder order, int64_t outputs);
/// `stored` is `count` matrices below each other, and so is the result. It holds one of them at a time.
StoredMatrix each_transposed(StoredMatrix stored, int64_t count);

}  // namespace pptrain
