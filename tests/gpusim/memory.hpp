#pragma once

#include <cstddef>
#include <cstdint>

namespace gpusim {

/// Every byte of fresh memory. It reads as NaN in each float type, and as -1 in the integer ones.
constexpr int poison = 0xff;

/// Memory that starts after a page and ends at a page that may not be touched.
class FencedBlock {
 public:
  FencedBlock(size_t bytes, size_t alignment);
  FencedBlock(const FencedBlock&) = delete;
  FencedBlock& operator=(const FencedBlock&) = delete;
  ~FencedBlock();

  std::byte* data() const { return data_; }
  size_t size() const { return bytes_; }
  bool holds(const void* start, size_t bytes) const;
  void set_accessible(bool accessible) const;
  /// Its content then repeats every few mebibytes, and takes no more memory than that.
  void fold() const;
  void fill_with_poison() const;
  /// Whether the gaps that alignment leaves before the fences are still poison.
  bool margins_intact() const;

 private:
  size_t bytes_;
  size_t inner_bytes_;
  std::byte* inner_;
  std::byte* data_;
};

/// Null if the card is full.
void* allocate_device(size_t bytes);
void free_device(void* start);
int64_t free_device_bytes();
/// What NCCL holds for itself. False if the card is full.
bool take_library_memory(int64_t bytes);
void return_library_memory(int64_t bytes);
bool is_device_memory(const void* start, size_t bytes);
void require_device_memory(const void* start, size_t bytes);

/// Device memory can be touched only between these, so host code that reads it faults.
void open_device_memory();
void close_device_memory();

void* allocate_pinned(size_t bytes);
void free_pinned(void* start);
bool is_pinned_memory(const void* start, size_t bytes);

}  // namespace gpusim
