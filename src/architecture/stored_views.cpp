#include "pptrain/architecture/stored_views.hpp"

#include <cstring>
#include <memory>
#include <mutex>

#include "pptrain/base/numbers.hpp"

namespace pptrain {
namespace {

/// Calls `visit` for each piece of the range that lies within one group: with the group, the piece's start in that
/// group, and its start in the range and its length.
template <class Visit>
void for_each_group(int64_t first, int64_t count, int64_t group_size, const Visit& visit) {
  for (int64_t done = 0; done < count;) {
    const int64_t within = (first + done) % group_size;
    const int64_t length = std::min(count - done, group_size - within);
    visit((first + done) / group_size, within, done, length);
    done += length;
  }
}

/// In tiles, so that both sides stay in the cache.
template <size_t ValueBytes>
void transpose_values(const std::byte* source, int64_t rows, int64_t columns, std::byte* result) {
  constexpr int64_t tile = 32;
  for (int64_t first_row = 0; first_row < rows; first_row += tile) {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = first_row; row < std::min(first_row + tile, rows); ++row)
        std::memcpy(result + (column * rows + row) * ValueBytes, source + (row * columns + column) * ValueBytes,
                    ValueBytes);
    }
  }
}

struct HeldMatrix {
  std::mutex mutex;
  int64_t index = -1;
  std::vector<std::byte> bytes;
};

}  // namespace

StoredMatrix matrix_of_rows(DType type, int64_t rows, int64_t columns, RowReader read_rows) {
  const auto read = [row_bytes = columns * size_of(type), whole = std::move(read_rows)](int64_t offset,
                                                                                        std::span<std::byte> bytes) {
    const int64_t first = offset / row_bytes;
    const int64_t count = divide_up(offset + std::ssize(bytes), row_bytes) - first;
    if (count * row_bytes == std::ssize(bytes)) return whole(first, count, bytes);
    std::vector<std::byte> around(count * row_bytes);
    whole(first, count, around);
    std::ranges::copy(std::span(around).subspan(offset % row_bytes, bytes.size()), bytes.begin());
  };
  return {read, type, rows, columns};
}

StoredMatrix stacked(std::vector<StoredMatrix> parts) {
  if (parts.size() == 1) return parts[0];
  StoredMatrix all{{}, parts[0].type, parts[0].rows * std::ssize(parts), parts[0].columns};
  all.read = [own = std::move(parts)](int64_t offset, std::span<std::byte> bytes) {
    for_each_group(offset, std::ssize(bytes), own[0].rows * own[0].row_bytes(),
                   [&](int64_t part, int64_t within, int64_t done, int64_t length) {
                     own[part].read(within, bytes.subspan(done, length));
                   });
  };
  return all;
}

StoredMatrix with_mean_rows(StoredMatrix stored, int64_t rows) {
  if (rows == stored.rows) return stored;
  const int64_t samples = std::min<int64_t>(stored.rows, 1024);
  std::vector<float> mean(stored.columns);
  std::vector<float> row(stored.columns);
  for (int64_t i = 0; i < samples; ++i) {
    convert(stored.read_rows(i * stored.rows / samples, 1).data(), stored.type, row.data(), DType::f32, stored.columns);
    for (size_t column = 0; column < row.size(); ++column) mean[column] += row[column] / static_cast<float>(samples);
  }
  std::vector<std::byte> mean_bytes(stored.row_bytes());
  convert(mean.data(), DType::f32, mean_bytes.data(), stored.type, stored.columns);
  const auto read_rows = [=](int64_t first, int64_t count, std::span<std::byte> bytes) {
    const int64_t own = std::clamp<int64_t>(stored.rows - first, 0, count);
    if (own > 0) stored.read(first * stored.row_bytes(), bytes.first(own * stored.row_bytes()));
    for (int64_t at = own; at < count; ++at) std::ranges::copy(mean_bytes, &bytes[at * stored.row_bytes()]);
  };
  return matrix_of_rows(stored.type, rows, stored.columns, read_rows);
}

StoredMatrix reordered(StoredMatrix stored, RowOrder order, int64_t outputs) {
  if (order.run == 0) return stored;
  const auto read_rows = [=](int64_t first, int64_t count, std::span<std::byte> rows) {
    const int64_t row_bytes = stored.row_bytes();
    // One read for a piece of a half, with the other half's rows between, instead of one for each run.
    for_each_group(first, count, outputs / 2, [&](int64_t /*half*/, int64_t /*within*/, int64_t done, int64_t length) {
      const auto place_of = [&](int64_t row) { return order.stored_row(first + done + row, outputs); };
      const std::vector<std::byte> around = stored.read_rows(place_of(0), place_of(length - 1) - place_of(0) + 1);
      for (int64_t row = 0; row < length; ++row)
        std::copy_n(&around[(place_of(row) - place_of(0)) * row_bytes], row_bytes, &rows[(done + row) * row_bytes]);
    });
  };
  return matrix_of_rows(stored.type, stored.rows, stored.columns, read_rows);
}

StoredMatrix each_transposed(StoredMatrix stored, int64_t count) {
  const int64_t rows = stored.rows / count;
  StoredMatrix result{{}, stored.type, count * stored.columns, rows};
  result.read = [rows, source = std::move(stored), held = std::make_shared<HeldMatrix>()](int64_t offset,
                                                                                          std::span<std::byte> bytes) {
    const auto transpose_one = size_of(source.type) == 2 ? transpose_values<2> : transpose_values<4>;
    const std::lock_guard lock(held->mutex);
    held->bytes.resize(rows * source.row_bytes());
    for_each_group(offset, std::ssize(bytes), std::ssize(held->bytes),
                   [&](int64_t index, int64_t within, int64_t done, int64_t length) {
                     if (held->index != index) {
                       transpose_one(source.read_rows(index * rows, rows).data(), rows, source.columns,
                                     held->bytes.data());
                       held->index = index;
                     }
                     std::copy_n(&held->bytes[within], length, &bytes[done]);
                   });
  };
  return result;
}

}  // namespace pptrain
