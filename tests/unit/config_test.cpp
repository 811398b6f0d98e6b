#include "pptrain/config/config.hpp"

#include "support.hpp"

using namespace pptrain;
using namespace pptrain::testing;

namespace {

const std::string required = "output_dir = 'out'\nmodel.path = 'model'\n[[data]]\npath = 'a.jsonl'\n";

Config load(const std::string& text, const std::vector<std::string>& overrides = {}) {
  return load_config(MemoryFile(text).path(), overrides);
}

}  // namespace

TEST_CASE("three keys make a config, and the rest have their documented defaults") {
  const Config config = load(required);
  CHECK(config.model.quantization == Quantization::nf4);
  CHECK(config.lora.rank == 16);
  CHECK(config.lora.alpha == 32);
  CHECK(config.train.max_length == 2048);
  CHECK_FALSE(config.optimizer.learning_rate);
  CHECK(config.optimizer.betas[1] == 0.999);
  CHECK(config.hardware.device == DeviceKind::cuda);
  CHECK_FALSE(config.hardware.stages);
}

TEST_CASE("--set takes TOML or a bare string, and the last one wins") {
  const Config config =
      load(required + "[train]\nepochs = 3\n[lora]\nrank = 'broken'\n",
           {"lora.rank=4", "lora.rank=8", "output_dir=2027-01-02", "data.path=b c.jsonl", "train.steps=5",
            "lora.targets=['q_proj', 'v_proj']", "hardware.memory_limit=['1GiB', '1.5 GB']"});
  CHECK(config.lora.rank == 8);
  CHECK(config.output_dir == "2027-01-02");
  CHECK(config.data.at(0).path == "b c.jsonl");
  CHECK(config.train.steps == 5);
  CHECK(config.lora.targets->size() == 2);
  CHECK(config.hardware.memory_limits == std::vector<int64_t>{1 << 30, 1'500'000'000});
}

TEST_CASE("--set reaches each of several data tables") {
  const std::string two = required + "[[data]]\npath = 'b.jsonl'\n[[eval_data]]\npath = 'e.jsonl'\n";
  CHECK(load(two, {"data.1.path=c"}).data.at(1).path == "c");
  CHECK(load(two, {"data=[{path='d'}]"}).data.size() == 1);
  CHECK(load(two, {"eval_data=[]"}).eval_data.empty());
  CHECK(contains(refusal_of([&] { load(two, {"data.path=c"}); }), "data.0.path"));
}

TEST_CASE("a byte-order mark and CRLF change nothing") {
  CHECK(load("\xef\xbb\xbfoutput_dir = 'o'\r\nmodel.path = 'm'\r\n[data]\r\npath = 'd'\r\n").data.at(0).path == "d");
}

TEST_CASE("a bad config is refused with its place and the remedy") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"[lora]\nrnak = 8", "line 6: unknown key lora.rnak. Did you mean lora.rank?"},
      {"[train]\nlearning_rate = 1e-4", "Did you mean optimizer.learning_rate?"},
      {"[lora]\nrank = 0", "lora.rank is 0, but must be a whole number from 1"},
      {"[lora]\nrank = 2.5", "must be a whole number"},
      {"[lora]\ndropout = 1", "from 0 to below 1"},
      {"[optimizer]\nlearning_rate = nan", "must be a number"},
      {"[optimizer]\nschedule = 'cos'", R"(one of "cosine", "linear", "constant")"},
      {"[train]\nshuffle = 'true'", "without quotes"},
      {"[train]\nepochs = 1\nsteps = 2", "Keep one"},
      {"[hardware]\nmemory_limit = 12", "12GiB"},
      {"[hardware]\ndevice = cpu", "line 6"},
      {"[[eval_data]]\neval_fraction = 0.0", "eval_data.path is missing"}};
  for (const auto& entry : cases) {
    const std::string message = refusal_of([&] { load(required + entry.first); });
    CHECK_MESSAGE(contains(message, entry.second), message);
  }
  CHECK(contains(refusal_of([] { load(""); }), "output_dir is missing"));
}

TEST_CASE("each [[sweep]] table gives the config of an ordinary run") {
  const std::string sweep =
      required + "[lora]\nalpha = 8\nrank = 2\n[[sweep]]\nname = 'a'\nlora.rank = 4\n[[sweep]]\nname = 'b'\n";
  const Config config = load(sweep, {"lora.rank=8", "sweep.1.train.seed=3"});
  REQUIRE(config.sweep.size() == 2);
  CHECK(config.sweep[0].settled == load(sweep, {"sweep=[]", "lora.rank=4", "output_dir=out/a"}).settled);
  CHECK(config.sweep[1].settled ==
        load(sweep, {"sweep=[]", "lora.rank=8", "train.seed=3", "output_dir=out/b"}).settled);

  const std::vector<std::pair<std::string, std::string>> cases{
      {"train.epochs = 2", "cannot set train.epochs"},
      {"lora.rnak = 2", "Did you mean lora.rank?"},
      {"lora.rank = 0", "line 13: lora.rank is 0"},
      {"[[sweep]]\nlora.rank = 2", "belongs to no named run"},
      {"[[sweep]]\nname = 'A'", "a name of its own"},
      {"[[sweep]]\nname = '..'", "a folder's name"},
      {"[[sweep]]\nname = 'x/y'", "a folder's name"},
      {"[hardware]\nchunks = 2", "without interleaving"},
      {"[checkpoint]\ncopy_command = 'cp a b'", "PPTRAIN_RUN"}};
  for (const auto& entry : cases) {
    const std::string message = refusal_of([&] { load(sweep + entry.first); });
    CHECK_MESSAGE(contains(message, entry.second), message);
  }
}
