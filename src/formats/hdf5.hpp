#pragma once

#include <hdf5.h>

#include <utility>
#include <vector>

#include "pptrain/formats/safetensors.hpp"

namespace pptrain {

/// An HDF5 file of f32 matrices and texts, each with a checksum that every read verifies.
/// The library is not thread-safe, so only one thread may use such files at a time.
class Hdf5File {
 public:
  Hdf5File(fs::path path, File::Mode mode);

  void write(const MatrixShape& shape, std::span<const float> values);
  void write(const std::string& name, const std::string& text);
  void set_attribute(const char* name, int64_t value);
  /// Without it, what was written is incomplete.
  void close();

  std::vector<float> read(const MatrixShape& shape) const;
  std::string read_text(const std::string& name) const;
  int64_t attribute(const char* name) const;

 private:
  class Id {
   public:
    explicit Id(hid_t id) : id_(id) {}
    Id(const Id&) = delete;
    Id& operator=(const Id&) = delete;
    ~Id() { release(); }

    operator hid_t() const { return id_; }
    int release() { return id_ < 0 ? 0 : H5Idec_ref(std::exchange(id_, H5I_INVALID_HID)); }

   private:
    hid_t id_;
  };

  hid_t open() const;
  hid_t checked(hid_t result) const;
  hid_t text_type(size_t length) const;
  void write_dataset(const std::string& name, hid_t type, hid_t space, std::span<const std::byte> bytes);
  void read_dataset(const std::string& name, hid_t dataset, hid_t type, std::span<std::byte> bytes) const;
  void write_attribute(hid_t owner, const char* name, hid_t type, const void* value);
  void read_attribute(hid_t owner, const char* name, hid_t type, void* value) const;

  fs::path path_;
  bool writes_;
  Id file_;
};

}  // namespace pptrain
