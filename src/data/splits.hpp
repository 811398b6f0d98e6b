#pragma once

#include <array>
#include <vector>

#include "pptrain/config/data_source.hpp"

namespace pptrain {

/// The words by which the `datasets` library tells splits.
constexpr auto split_words = std::to_array<std::pair<std::string_view, std::string_view>>({{"train", "train"},
                                                                                           {"training", "train"},
                                                                                           {"validation", "validation"},
                                                                                           {"valid", "validation"},
                                                                                           {"val", "validation"},
                                                                                           {"dev", "validation"},
                                                                                           {"test", "test"},
                                                                                           {"testing", "test"},
                                                                                           {"eval", "test"},
                                                                                           {"evaluation", "test"}});

/// On its own, as in "pets_train2.jsonl".
bool has_word(std::string_view name, std::string_view word);
/// The NAME of a file NAME-00000-of-00002, and otherwise empty.
std::string split_of_shard(const std::string& name);

/// Which splits are taken where data.split names none.
enum class SplitUse : uint8_t {
  training,
  evaluation,
  as_matched  ///< a glob, which must not mix the training split with others
};

/// The files of the wanted split, by the names that the Hub's data sets give them. `files` are relative to the folder.
std::vector<fs::path> files_of_split(const std::vector<fs::path>& files, const DataSource& source, SplitUse use);

}  // namespace pptrain
