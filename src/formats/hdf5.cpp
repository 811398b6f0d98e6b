#include "hdf5.hpp"

#include <array>

#include "pptrain/base/digest.hpp"
#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

constexpr const char* checksum_name = "xxh128";
constexpr size_t checksum_length = 32;

/// The innermost entry of the library's stack of errors, which is the cause.
std::string hdf5_reason() {
  std::string reason;
  const auto take_first = [](unsigned depth, const H5E_error2_t* error, void* text) {
    if (depth == 0) *static_cast<std::string*>(text) = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, take_first, &reason);
  // A failed system call comes with a page of its arguments.
  constexpr std::string_view opening = "error message = '";
  const size_t found = reason.find(opening);
  if (found == std::string::npos) return reason;
  reason.erase(0, found + opening.size());
  return reason.substr(0, reason.find('\''));
}

}  // namespace

Hdf5File::Hdf5File(fs::path path, File::Mode mode)
    : path_(std::move(path)), writes_(mode != File::Mode::read), file_(open()) {}

hid_t Hdf5File::open() const {
  H5dont_atexit();  // after a failed write, the library's own clean-up crashes
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  const Id access(checked(H5Pcreate(H5P_FILE_ACCESS)));
  checked(H5Pset_file_locking(access, false, true));  // locks fail on NFS and Lustre
  // From 1.8 on, the file's own structures have checksums too.
  checked(H5Pset_libver_bounds(access, H5F_LIBVER_V18, H5F_LIBVER_V18));
  return checked(writes_ ? H5Fcreate(path_.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, access)
                         : H5Fopen(path_.c_str(), H5F_ACC_RDONLY, access));
}

hid_t Hdf5File::checked(hid_t result) const {
  if (result >= 0) return result;
  if (writes_) fail_writing(path_, hdf5_reason());
  fail("{}", hdf5_reason());
}

void Hdf5File::close() { checked(file_.release()); }

hid_t Hdf5File::text_type(size_t length) const {
  const hid_t type = checked(H5Tcopy(H5T_C_S1));
  checked(H5Tset_size(type, length));
  checked(H5Tset_strpad(type, H5T_STR_NULLPAD));
  return type;
}

void Hdf5File::write_attribute(hid_t owner, const char* name, hid_t type, const void* value) {
  const Id scalar(checked(H5Screate(H5S_SCALAR)));
  const Id stored(checked(H5Acreate2(owner, name, type, scalar, H5P_DEFAULT, H5P_DEFAULT)));
  checked(H5Awrite(stored, type, value));
}

void Hdf5File::read_attribute(hid_t owner, const char* name, hid_t type, void* value) const {
  const Id stored(checked(H5Aopen(owner, name, H5P_DEFAULT)));
  if (H5Sget_simple_extent_npoints(Id(checked(H5Aget_space(stored)))) != 1) fail("{} is no single value", name);
  checked(H5Aread(stored, type, value));
}

void Hdf5File::set_attribute(const char* name, int64_t value) {
  write_attribute(file_, name, H5T_NATIVE_INT64, &value);
}

int64_t Hdf5File::attribute(const char* name) const {
  int64_t value = 0;
  read_attribute(file_, name, H5T_NATIVE_INT64, &value);
  return value;
}

void Hdf5File::write_dataset(const std::string& name, hid_t type, hid_t space, std::span<const std::byte> bytes) {
  const Id links(checked(H5Pcreate(H5P_LINK_CREATE)));
  checked(H5Pset_create_intermediate_group(links, 1));
  Id dataset(checked(H5Dcreate2(file_, name.c_str(), type, space, links, H5P_DEFAULT, H5P_DEFAULT)));
  checked(H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, bytes.data()));
  write_attribute(dataset, checksum_name, Id(text_type(checksum_length)), Digest().add(bytes).hex().data());
  checked(dataset.release());  // small datasets reach the file only now
}

void Hdf5File::read_dataset(const std::string& name, hid_t dataset, hid_t type, std::span<std::byte> bytes) const {
  if (H5Sget_simple_extent_npoints(Id(checked(H5Dget_space(dataset)))) * H5Tget_size(type) != bytes.size()) {
    fail("{} has the wrong size", name);
  }
  checked(H5Dread(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, bytes.data()));
  std::string checksum(checksum_length, ' ');
  read_attribute(dataset, checksum_name, Id(text_type(checksum_length)), checksum.data());
  if (checksum != Digest().add(bytes).hex()) fail("{} does not match its checksum", name);
}

void Hdf5File::write(const MatrixShape& shape, std::span<const float> values) {
  const std::array sizes{static_cast<hsize_t>(shape.rows), static_cast<hsize_t>(shape.columns)};
  write_dataset(shape.name, H5T_NATIVE_FLOAT, Id(checked(H5Screate_simple(2, sizes.data(), nullptr))),
                std::as_bytes(values));
}

std::vector<float> Hdf5File::read(const MatrixShape& shape) const {
  std::vector<float> values(shape.rows * shape.columns);
  read_dataset(shape.name, Id(checked(H5Dopen2(file_, shape.name.c_str(), H5P_DEFAULT))), H5T_NATIVE_FLOAT,
               std::as_writable_bytes(std::span(values)));
  return values;
}

// Texts have a fixed length, since those of variable length lie in a heap that has no checksum.
void Hdf5File::write(const std::string& name, const std::string& text) {
  write_dataset(name, Id(text_type(text.size())), Id(checked(H5Screate(H5S_SCALAR))), std::as_bytes(std::span(text)));
}

std::string Hdf5File::read_text(const std::string& name) const {
  const Id dataset(checked(H5Dopen2(file_, name.c_str(), H5P_DEFAULT)));
  const size_t length = H5Tget_size(Id(checked(H5Dget_type(dataset))));
  hsize_t file_size = 0;
  checked(H5Fget_filesize(file_, &file_size));
  if (length > file_size) fail("{} is longer than the file", name);
  std::string text(length, ' ');
  read_dataset(name, dataset, Id(text_type(length)), std::as_writable_bytes(std::span(text)));
  return text;
}

}  // namespace pptrain
