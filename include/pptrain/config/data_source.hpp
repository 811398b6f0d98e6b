#pragma once

#include <map>
#include <optional>
#include <vector>

#include "pptrain/base/files.hpp"

namespace pptrain {

enum class FileType : uint8_t { json, csv, parquet, text, arrow };
enum class RecordForm : uint8_t { tokens, messages, text, sharegpt, alpaca, completion, preference };
enum class TrainOn : uint8_t { assistant, last, all };
enum class Reasoning : uint8_t { field, inline_block, drop };
enum class LongExamples : uint8_t { cut, drop, split, refuse };

/// One end of a slice, as in split = "train[:20%]". Below 0, it counts from the last record.
struct SliceBound {
  int64_t value = 0;
  bool percent = false;
};

/// One [[data]] or [[eval_data]] table. The defaults are in src/config/source_keys.cpp; an empty optional is "auto".
struct DataSource {
  fs::path path;
  std::string split;  ///< empty for "auto"
  std::optional<SliceBound> slice_begin;
  std::optional<SliceBound> slice_end;
  std::string subset;
  std::string name;
  double eval_fraction{};
  double weight{};

  std::optional<FileType> file_type;
  std::optional<RecordForm> format;
  std::map<std::string, std::string> columns;  ///< pptrain's name for a field -> the user's name
  std::map<std::string, std::string> formats;  ///< pptrain's name for a field -> the format string that makes it
  std::vector<std::string> ignored_fields;

  std::optional<bool> as_chat;
  std::optional<fs::path> chat_template;
  std::string template_arguments = "{}";  ///< a JSON object
  Reasoning reasoning{};
  bool merge_system{};
  TrainOn train_on{};
  std::optional<LongExamples> long_examples;
  bool skip_bad_records{};
  std::optional<fs::path> cache_dir;
  bool legacy{};  ///< ignore unknown fields and splits, as earlier versions did

  bool maps(const std::string& field) const { return columns.contains(field) || formats.contains(field); }
};

}  // namespace pptrain
