#pragma once

#include <string>
#include <string_view>

namespace pptrain {

inline constexpr std::string_view hub_dataset_prefix = "hf://datasets/";

/// Whether it has the form owner/name.
bool is_hub_id(const std::string& text);
/// Whether it is the 40 digits of a commit's hash.
bool is_full_commit(const std::string& text);

}  // namespace pptrain
