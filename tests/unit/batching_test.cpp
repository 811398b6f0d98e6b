#include <map>

#include "pptrain/data/micro_batch.hpp"
#include "pptrain/data/steps.hpp"
#include "support.hpp"

using namespace pptrain;
using namespace pptrain::testing;

namespace {

/// Every token of an example is its id, and so is every label but the first.
Examples numbered_examples(std::mt19937& chance, int count, int longest) {
  Examples examples;
  for (int id = 0; id < count; ++id) {
    const std::vector<int32_t> tokens(between(chance, 2, longest), id);
    examples.add({tokens, tokens, id});
  }
  return examples;
}

/// Each target's dropout key, by example and position.
using Keys = std::map<std::pair<int32_t, int32_t>, uint32_t>;

Keys pack_and_check(const Examples& batch, const Layout& layout) {
  Keys keys;
  for (int replica = 0; replica < layout.replicas; ++replica) {
    for (const MicroBatch& packed : pack(batch, layout, replica, {7})) {
      CHECK(packed.rows() <= layout.token_capacity);
      CHECK(packed.rows() % layout.token_multiple == 0);
      for (size_t i = 0; i < packed.target_rows.size() && packed.target_rows[i] >= 0; ++i) {
        const int32_t row = packed.target_rows[i];
        REQUIRE(packed.tokens[row] == packed.target_labels[i]);  // no example predicts its neighbour
        REQUIRE(keys.emplace(std::pair(packed.tokens[row], packed.positions[row]), packed.token_keys[row]).second);
      }
    }
  }
  return keys;
}

Layout random_layout(std::mt19937& chance, int64_t longest) {
  Layout layout;
  layout.replicas = between(chance, 1, 4);
  layout.device = between(chance, 0, 1) == 0 ? DeviceKind::cpu : DeviceKind::cuda;
  layout.token_multiple = traits_of(layout.device).row_multiple;
  layout.micro_batch_tokens = between(chance, 1, 300);
  layout.token_capacity = round_up(std::max(longest, layout.micro_batch_tokens), layout.token_multiple);
  return layout;
}

std::vector<int64_t> ids_of_steps(StepPlan& plan, int64_t first, int64_t last) {
  std::vector<int64_t> ids;
  for (int64_t step = first; step <= last; ++step) std::ranges::copy(plan.batch(step).ids, std::back_inserter(ids));
  return ids;
}

}  // namespace

TEST_CASE("any layout packs each target once, with the same dropout key") {
  std::mt19937 chance(1);
  for (int trial = 0; trial < 100; ++trial) {
    const Examples batch = numbered_examples(chance, between(chance, 1, 40), 90);
    const Keys keys = pack_and_check(batch, random_layout(chance, batch.longest()));
    CHECK(std::ssize(keys) == batch.targets());
    CHECK(keys == pack_and_check(batch, random_layout(chance, batch.longest())));
  }
}

TEST_CASE("an epoch takes each example once, and the next takes another order") {
  std::mt19937 chance(2);
  const Examples examples = numbered_examples(chance, 103, 50);
  TrainSettings settings = config_from_overrides({"train.epochs=2", "train.examples_per_step=10"}).train;
  StepPlan plan(examples, settings);
  REQUIRE(plan.steps() == 22);
  const std::vector<int64_t> first = ids_of_steps(plan, 1, 11);
  const std::vector<int64_t> second = ids_of_steps(plan, 12, 22);
  CHECK(std::ranges::is_permutation(first, examples.ids));
  CHECK(std::ranges::is_permutation(second, examples.ids));
  CHECK(first != second);

  settings.shuffle = false;
  StepPlan in_order(examples, settings);
  CHECK(ids_of_steps(in_order, 12, 22) == examples.ids);
}

TEST_CASE("a step stays within tokens_per_step, unless one example is longer") {
  std::mt19937 chance(3);
  const Examples examples = numbered_examples(chance, 200, 150);
  StepPlan plan(examples, config_from_overrides({"train.tokens_per_step=128", "train.epochs=1"}).train);
  int64_t seen = 0;
  for (int64_t step = 1; step <= plan.steps(); ++step) {
    const Examples batch = plan.batch(step);
    CHECK((batch.tokens.size() <= 128 || batch.size() == 1));
    seen += batch.size();
  }
  CHECK(seen == examples.size());
}

TEST_CASE("weights repeat and thin out sets, and over the epochs favour no example") {
  std::mt19937 chance(5);
  const Examples examples = numbered_examples(chance, 30, 50);
  for (const char* shuffle : {"train.shuffle=true", "train.shuffle=false"}) {
    const auto settings = config_from_overrides({"train.epochs=4", "train.examples_per_step=100", shuffle}).train;
    const std::vector<WeightedRange> sets{{0, 10, 2.5}, {10, 30, 0.25}};
    StepPlan plan(examples, settings, sets);
    REQUIRE(plan.steps() == 4);
    CHECK(std::ssize(plan.batch(1).tokens) <= plan.most_tokens());
    const std::vector<int64_t> ids = ids_of_steps(plan, 1, 4);
    for (int64_t id = 0; id < 30; ++id) CHECK(std::ranges::count(ids, id) == (id < 10 ? 10 : 1));
    CHECK(StepPlan(examples, settings, sets).batch(4).ids == plan.batch(4).ids);
  }
}

TEST_CASE("sets of weight 1 are shuffled as one") {
  std::mt19937 chance(6);
  const Examples examples = numbered_examples(chance, 30, 50);
  StepPlan plan(examples, config_from_overrides({"train.examples_per_step=30"}).train, {{0, 10}, {10, 30}});
  CHECK(plan.batch(1).ids == shuffled_order(30, random_key(0, "order").with(0)));
}

TEST_CASE("the automatic batch and epochs give both 150 and 150,000 chats a sensible number of steps") {
  std::mt19937 chance(4);
  const TrainSettings defaults = config_from_overrides({}).train;
  for (const int examples : {150, 1500, 15'000, 150'000}) {
    const Examples data = numbered_examples(chance, examples, 100);
    const StepPlan plan(data, defaults);
    CHECK((plan.steps() >= 140 && plan.steps() <= 2000));
    if (examples > 15'000) CHECK(plan.epochs() == 1);
  }
}
