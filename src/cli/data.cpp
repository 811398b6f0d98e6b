#include <fmt/ranges.h>

#include <iostream>

#include "command.hpp"
#include "pptrain/core/log.hpp"
#include "pptrain/data/dataset.hpp"
#include "pptrain/formats/model_spec.hpp"

namespace pptrain {
namespace {

void run_data_command(const Arguments& arguments) {
  const Config config = arguments.config();
  const auto files = open_model(config.model.path);
  const Dataset data = load_dataset(config, *files, read_model_spec(config_json_of(*files)).vocabulary);
  if (!arguments.flags.contains("dump")) {
    std::cout << data.summary() << '\n';
    return;
  }
  log_line(data.summary());
  for (int64_t i = 0; i < data.train.size(); ++i) {
    std::cout << fmt::format("{{\"input_ids\": [{}], \"labels\": [{}]}}\n", fmt::join(data.train[i].tokens, ", "),
                             fmt::join(data.train[i].labels, ", "));
  }
}

}  // namespace

Command data_command() {
  return {"data",
          "data CONFIG [--dump]",
          "check the data; needs no weights and no GPU",
          {{"dump", "print each training example's input_ids and labels"}},
          run_data_command};
}

}  // namespace pptrain
