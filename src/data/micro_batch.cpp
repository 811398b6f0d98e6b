#include "pptrain/data/micro_batch.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

using Group = std::vector<int64_t>;

/// The longest example first, each into the group with the least work that has room. Empty if they do not fit.
std::vector<Group> balance(const Examples& batch, const Group& longest_first, int64_t count, const Layout& layout) {
  using Load = std::tuple<int64_t, int64_t, int64_t>;  // work, tokens, group
  std::set<Load> loads;
  for (int64_t group = 0; group < count; ++group) loads.emplace(0, 0, group);
  std::vector<Group> groups(count);
  for (const int64_t example : longest_first) {
    const int64_t length = batch[example].length();
    const auto chosen = std::ranges::find_if(
        loads, [&](const Load& load) { return std::get<1>(load) + length <= layout.token_capacity; });
    if (chosen == loads.end()) return {};
    const auto [work, tokens, group] = loads.extract(chosen).value();
    loads.emplace(work + length + length * length / layout.attention_length, tokens + length, group);
    groups[group].push_back(example);
  }
  return groups;
}

/// A multiple of the replicas in number, so that they finish together. Some may be empty.
std::vector<Group> group_examples(const Examples& batch, const Layout& layout) {
  expect(batch.longest() <= layout.token_capacity, "every example to fit a micro-batch");
  Group order(batch.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t example) { return batch[example].length(); });
  int64_t each = divide_up(std::ssize(batch.tokens), layout.replicas * layout.micro_batch_tokens);
  for (each = std::max<int64_t>(each, 1);; each += 1 + each / 32) {
    each = round_up(each, layout.micro_batch_multiple());
    auto groups = balance(batch, order, each * layout.replicas, layout);
    if (!groups.empty()) return groups;
  }
}

void append(const ExampleView& example, RandomKey noise, MicroBatch& packed) {
  const RandomKey example_key = noise.with(example.id);
  for (int32_t position = 0; position < example.length(); ++position) {
    if (position + 1 < example.length() && example.labels[position + 1] != ignored_label) {
      packed.target_rows.push_back(static_cast<int32_t>(packed.rows()));
      packed.target_labels.push_back(example.labels[position + 1]);
    }
    packed.tokens.push_back(example.tokens[position]);
    packed.positions.push_back(position);
    packed.token_keys.push_back(static_cast<uint32_t>(example_key.with(position).bits));
  }
}

void round_out(const Layout& layout, MicroBatch& packed) {
  const int64_t filler = round_up(packed.rows(), layout.token_multiple) - packed.rows();
  append({std::vector<int32_t>(filler, 0), std::vector<int32_t>(filler, ignored_label)}, {}, packed);
  const int64_t targets = round_up(std::ssize(packed.target_rows), traits_of(layout.device).row_multiple);
  packed.target_rows.resize(targets, -1);
  packed.target_labels.resize(targets, ignored_label);
  packed.target_examples.resize(targets, 0);
}

}  // namespace

std::vector<MicroBatch> pack(const Examples& batch, const Layout& layout, int replica, RandomKey noise) {
  const std::vector<Group> groups = group_examples(batch, layout);
  std::vector<MicroBatch> micro_batches;
  for (size_t group = replica; group < groups.size() && !groups[group].empty(); group += layout.replicas) {
    MicroBatch& packed = micro_batches.emplace_back();
    for (const int64_t example : groups[group]) {
      append(batch[example], noise, packed);
      packed.target_examples.resize(packed.target_rows.size(), static_cast<int32_t>(example));
    }
    round_out(layout, packed);
  }
  return micro_batches;
}

}  // namespace pptrain
