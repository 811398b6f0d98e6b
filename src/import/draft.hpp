#pragma once

#include "pptrain/base/json.hpp"
#include "pptrain/import/import.hpp"

namespace pptrain {

/// Values by key, in the order in which they are printed.
using DraftTable = nlohmann::ordered_json;

/// A config in the making, and what is to be said about it.
class Draft {
 public:
  /// `key` is a full name, such as "lora.rank".
  void set(const std::string& key, const Json& value) { keys_[key] = value; }
  bool has(const std::string& key) const { return keys_.contains(key); }
  std::string model_path() const { return keys_.at("model.path"); }
  void add_source(bool trained, DraftTable source) { (trained ? data_ : eval_data_).push_back(std::move(source)); }

  /// For a setting that changes the result, and is not carried over as it is.
  void note(const std::string& their_key, std::string_view difference);
  /// For one that does not change it.
  void leave_out(const std::string& their_key) { left_out_.push_back(their_key); }

  /// Refuses values that pptrain would refuse.
  ImportedConfig finish(const std::string& title) const;

 private:
  DraftTable keys_ = DraftTable::object();
  std::vector<DraftTable> data_;
  std::vector<DraftTable> eval_data_;
  std::vector<std::string> notes_;
  std::vector<std::string> left_out_;
};

}  // namespace pptrain
