// A file of TFRecords, each an Event of TensorBoard's protocol buffers. Six of their fields are all that scalars need.

#include "pptrain/formats/event_file.hpp"

#include <fmt/format.h>

#include <bit>
#include <boost/crc.hpp>
#include <chrono>
#include <utility>
#include <vector>

#include "pptrain/formats/little_endian.hpp"

namespace pptrain {
namespace {

enum class Wire : uint8_t { varint = 0, fixed64 = 1, sized = 2, fixed32 = 5 };

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 128; value /= 128) bytes += static_cast<char>(128 + value % 128);
  return bytes + static_cast<char>(value);
}

std::string wire_field(int number, Wire wire, const std::string& bytes) {
  return varint(8 * number + static_cast<int>(wire)) + (wire == Wire::sized ? varint(bytes.size()) : "") + bytes;
}

std::string with_checksum(const std::string& bytes) {
  boost::crc_optimal<32, 0x1edc6f41, UINT32_MAX, UINT32_MAX, true, true> castagnoli;
  castagnoli.process_bytes(bytes.data(), bytes.size());
  return bytes + little_endian(std::rotr(static_cast<uint32_t>(castagnoli.checksum()), 15) + 0xa282ead8U);
}

fs::path fresh_event_path(const fs::path& folder) {
  make_folder(folder);
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(folder), {})) {
    if (file.extension() == ".pptrain") fs::remove(file);
  }
  return folder / fmt::format("events.out.tfevents.{:.3f}.pptrain", unix_seconds_now());
}

}  // namespace

double unix_seconds_now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

EventFile::EventFile(const fs::path& folder) : file_(fresh_event_path(folder), File::Mode::replace) {
  add_event(unix_seconds_now(), wire_field(3, Wire::sized, "brain.Event:2"));
}

void EventFile::add(std::string_view tag, int64_t step, double value, double unix_seconds) {
  const std::string scalar = wire_field(1, Wire::sized, std::string(tag)) +
                             wire_field(2, Wire::fixed32, little_endian(static_cast<float>(value)));
  add_event(unix_seconds,
            wire_field(2, Wire::varint, varint(step)) + wire_field(5, Wire::sized, wire_field(1, Wire::sized, scalar)));
}

void EventFile::add_event(double unix_seconds, const std::string& fields) {
  const std::string event = wire_field(1, Wire::fixed64, little_endian(unix_seconds)) + fields;
  unwritten_ += with_checksum(little_endian(uint64_t{event.size()})) + with_checksum(event);
}

void EventFile::flush() { file_.write(std::exchange(unwritten_, {})); }

}  // namespace pptrain
