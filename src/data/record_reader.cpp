#include "record_reader.hpp"

#include "data_files.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/text/unicode.hpp"

namespace pptrain {
namespace {

/// As a stream, which is what save_to_disk writes, or as a file.
bool starts_like_arrow(std::string_view start) {
  using namespace std::string_view_literals;
  return start.starts_with("\xff\xff\xff\xff") || start.starts_with("ARROW1\0"sv);
}

void refuse_other_formats(const fs::path& path, std::string_view start) {
  constexpr std::string_view unpack = "is compressed twice, or in a way that pptrain does not read. Unpack it";
  constexpr std::string_view wide = "is in UTF-16. Save it as UTF-8";
  constexpr std::string_view sheet = R"(is a spreadsheet or an archive. Save it as "CSV UTF-8", or unpack it)";
  constexpr auto signatures = std::to_array<std::pair<std::string_view, std::string_view>>(
      {{"\x1f\x8b", unpack},
       {"\x28\xb5\x2f\xfd", unpack},
       {"\xfd\x37zXZ", unpack},
       {"\x04\x22\x4d\x18", unpack},
       {"7z\xbc\xaf", unpack},
       {"PK\x03\x04", sheet},
       {"\xd0\xcf\x11\xe0", sheet},
       {"\xff\xfe", wide},
       {"\xfe\xff", wide},
       {"version https://git-lfs", "only points to the data. Run `git lfs pull`"}});
  for (const auto& [signature, message] : signatures) {
    if (start.starts_with(signature)) refuse("{} {}", printable(path.string()), message);
  }
  if (start.size() > 263 && start.substr(257, 5) == "ustar" && start[256] == '\0') {
    refuse("{} is a tar archive. Unpack it, and name the folder", printable(path.string()));
  }
  if (start.substr(0, 4).find('\0') != std::string_view::npos) {
    refuse("{} is not text in UTF-8. Save it so", printable(path.string()));
  }
}

bool starts_like_json(std::string_view start) {
  const size_t brace = start.find_first_not_of(" \t\r\n[");
  if (brace == std::string_view::npos || start[brace] != '{') return false;
  const size_t quote = start.find_first_not_of(" \t\r\n", brace + 1);
  return quote != std::string_view::npos && start[quote] == '"';
}

FileType detected_type(const fs::path& path, std::string_view start) {
  if (start.starts_with("PAR1\x15")) return FileType::parquet;
  if (starts_like_arrow(start)) return FileType::arrow;
  return starts_like_json(start) ? FileType::json : type_by_extension(path).value_or(FileType::json);
}

}  // namespace

std::string Record::place() const {
  return fmt::format("record {}{}", number, line == number ? "" : fmt::format(" (line {})", line));
}

void refuse_record(const fs::path& path, const Record& record, std::string_view fault) {
  refuse("{}, {}: {}", printable(path.string()), record.place(), printable(fault));
}

std::unique_ptr<RecordReader> open_records(const fs::path& path, const DataSource& source, PythonPool& pythons) {
  ByteStream stream(path);
  stream.grow();
  refuse_other_formats(path, stream.window());
  stream.skip(byte_order_mark);
  const FileType type = source.file_type ? *source.file_type : detected_type(path, stream.window());
  if (type == FileType::json) return open_json(std::move(stream));
  return type == FileType::text ? open_text(std::move(stream))
                                : open_table(std::move(stream), type, source.legacy, pythons);
}

}  // namespace pptrain
