#include "digested_weights.hpp"

#include <sstream>

#include "pptrain/base/error.hpp"

namespace pptrain {

StoredMatrix DigestedWeights::matrix(const std::string& name, int64_t rows, int64_t columns) {
  StoredMatrix stored = source_.matrix(name, rows, columns);
  Digest& digest = digests_[name];
  stored.read = [&digest, read = stored.read](int64_t offset, std::span<std::byte> bytes) {
    read(offset, bytes);
    if (offset == 0) digest = Digest();  // a tied embedding is read twice
    digest.add(bytes);
  };
  return stored;
}

Identity DigestedWeights::gather(const World& world) const {
  std::string own;
  for (const auto& [name, digest] : digests_) own += fmt::format("{} {}\n", name, digest.hex());
  Identity identity;
  const std::vector<std::string> all = world.all_gather(own);
  for (int rank = 0; rank < world.size(); ++rank) {
    std::istringstream lines(all[rank]);
    for (std::string name, digest; lines >> name >> digest;) {
      if (identity.emplace(std::string(tensor_prefix) + name, digest).first->second == digest) continue;
      refuse("rank {} on {} has other values for {} than an earlier rank. Copy the model again", rank,
             world.hosts()[rank], name);
    }
  }
  return identity;
}

}  // namespace pptrain
