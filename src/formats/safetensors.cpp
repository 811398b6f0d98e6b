#include "pptrain/formats/safetensors.hpp"

#include <fmt/ranges.h>
#include <sys/mman.h>

#include <cmath>
#include <memory>

#include "pptrain/base/json.hpp"
#include "pptrain/base/numbers.hpp"
#include "pptrain/formats/little_endian.hpp"

namespace pptrain {
namespace {

constexpr int64_t length_bytes = sizeof(uint64_t);
constexpr uint64_t longest_header = 100'000'000;  // the format's own limit

const std::map<std::string, DType> float_types{{"F32", DType::f32}, {"BF16", DType::bf16}, {"F16", DType::f16}};

[[noreturn]] void refuse_damaged(const fs::path& path, std::string_view reason) {
  refuse("{} is not a whole safetensors file: {}. Download it again (in a git clone, with `git lfs pull`)",
         path.string(), reason);
}

bool fills_its_shape(const TensorEntry& entry) {
  if (!entry.float_type()) return true;
  auto bytes = static_cast<double>(size_of(*entry.float_type()));  // a double, so that no shape overflows it
  for (const int64_t size : entry.shape) bytes *= size < 0 ? NAN : static_cast<double>(size);
  return bytes == static_cast<double>(entry.bytes);
}

/// An embedding takes gigabytes, and faulting those in by small pages takes longer than reading them.
std::vector<std::byte> zeros_in_huge_pages(size_t count) {
  constexpr size_t huge_page = 2 * mebibyte;
  std::vector<std::byte> bytes;
  bytes.reserve(count);
  void* start = bytes.data();
  if (size_t rest = count; std::align(huge_page, huge_page, start, rest)) madvise(start, rest, MADV_HUGEPAGE);
  bytes.resize(count);
  return bytes;
}

}  // namespace

std::vector<std::byte> StoredMatrix::read_rows(int64_t first, int64_t count) const {
  std::vector<std::byte> bytes = zeros_in_huge_pages(count * row_bytes());
  read(first * row_bytes(), bytes);
  return bytes;
}

std::vector<float> StoredMatrix::read_floats() const {
  std::vector<float> values(rows * columns);
  convert(read_rows(0, rows).data(), type, values.data(), DType::f32, rows * columns);
  return values;
}

SafetensorsReader::SafetensorsReader(const fs::path& path) : file_(path, File::Mode::read) {
  const int64_t size = file_.size();
  uint64_t length = 0;
  if (size < length_bytes) refuse_damaged(path, "it has no header");
  file_.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > std::min<uint64_t>(longest_header, size - length_bytes)) refuse_damaged(path, "it has no header");
  std::string header(length, ' ');
  file_.read(length_bytes, std::as_writable_bytes(std::span(header)));
  const int64_t start = length_bytes + std::ssize(header);
  try {
    const Json tensors = parse_json(header);
    for (const auto& [name, note] : field(tensors, "__metadata__").items()) {
      if (note.is_string()) notes_[name] = note;
    }
    for (const auto& [name, entry] : tensors.items()) {
      if (name == "__metadata__") continue;
      const auto [begin, end] = entry.at("data_offsets").get<std::pair<int64_t, int64_t>>();
      if (begin < 0 || begin > end || end > size - start) refuse("{} lies past its end", name);
      entries_[name] = {{name, entry.at("dtype"), entry.at("shape"), end - begin}, start + begin};
      if (!fills_its_shape(entries_[name].first)) refuse("{} has the wrong size", name);
    }
  } catch (const Json::exception& error) {
    refuse_damaged(path, reason_of(error));
  } catch (const Refusal& error) {
    refuse_damaged(path, error.what());
  }
}

std::vector<std::string> SafetensorsReader::names() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) names.push_back(name);
  return names;
}

const TensorEntry& SafetensorsReader::entry(const std::string& name, std::string_view promised_by) const {
  if (!entries_.contains(name)) {
    refuse("{} has no tensor {}. Check that it belongs to the {} beside it", file_.path().string(), name, promised_by);
  }
  return entries_.at(name).first;
}

StoredMatrix SafetensorsReader::bytes(const std::string& name) const {
  const int64_t count = entry(name).bytes;
  const auto read = [this, begin = entries_.at(name).second](int64_t offset, std::span<std::byte> part) {
    file_.read(begin + offset, part);
  };
  return {read, DType::u8, 1, count};
}

StoredMatrix SafetensorsReader::matrix(const std::string& name, int64_t rows, int64_t columns,
                                       std::string_view shape_source) const {
  const std::string path = file_.path().string();
  const TensorEntry& stored = entry(name, shape_source);
  if (!stored.float_type())
    refuse("{}: {} has the type {}. Use weights in bf16, fp16 or fp32", path, name, stored.type);
  if (stored.shape != std::vector{rows, columns} && (rows != 1 || stored.shape != std::vector{columns})) {
    refuse("{}: {} has the shape [{}], but {} asks for [{}, {}]. Check that they belong to the same model", path, name,
           fmt::join(stored.shape, ", "), shape_source, rows, columns);
  }
  return {bytes(name).read, *stored.float_type(), rows, columns};
}

std::optional<DType> TensorEntry::float_type() const {
  return float_types.contains(type) ? std::optional(float_types.at(type)) : std::nullopt;
}

void TensorEntry::set_type(DType wanted) {
  type = std::ranges::find(float_types, wanted, &decltype(float_types)::value_type::second)->first;
  bytes = size_of(wanted);
  for (const int64_t size : shape) bytes *= size;
}

std::string safetensors_header(const std::vector<TensorEntry>& entries, Notes notes) {
  notes["format"] = "pt";
  Json tensors{{"__metadata__", notes}};
  int64_t end = 0;
  for (const auto& [name, type, shape, bytes] : entries) {
    const int64_t begin = std::exchange(end, end + bytes);
    tensors[name] = {{"dtype", type}, {"shape", shape}, {"data_offsets", {begin, end}}};
  }
  std::string header = tensors.dump();
  header.resize(round_up(std::ssize(header), length_bytes), ' ');
  return little_endian(uint64_t{header.size()}) + header;
}

}  // namespace pptrain
