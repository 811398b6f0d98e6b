#include <unistd.h>

#include <iostream>

#include "command.hpp"
#include "pptrain/architecture/model_spec.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/base/system.hpp"
#include "pptrain/data/report.hpp"
#include "pptrain/text/extended_files.hpp"

namespace pptrain {
namespace {

void run_data_command(const Arguments& arguments) {
  const Config config = arguments.config();
  const int samples = arguments.number("samples", 2, 0, INT32_MAX);
  ExtendedFiles files(config.model.path);
  const Dataset data = load_dataset(config, files, files.add_tokens(config, read_model_spec(config_json_of(files))));
  const bool with_text = arguments.flags.contains("text");
  if (!arguments.flags.contains("dump") && !with_text) {
    const SampleStyle style{samples, files.find_local("tokenizer.json").has_value(),
                            isatty(STDOUT_FILENO) == 1 && !environment("NO_COLOR")};
    std::cout << describe(data, style) << '\n';
    return;
  }
  log_line(summarize(data));
  const Tokenizer* tokenizer = with_text ? data.tokenizer.get().get() : nullptr;
  for (int64_t i = 0; i < data.train.size() && std::cout; ++i) {
    const Examples one = data.train.range(i, i + 1);
    for (const ExampleView& half : halves_of(one[0])) std::cout << json_of(half, tokenizer) << '\n';
  }
}

}  // namespace

Command data_command() {
  return {"data",
          "data CONFIG [--dump]",
          "check the data and show what is trained; needs no weights and no GPU",
          {{"dump", "print each training example's input_ids and labels"},
           {"text", "the same as --dump, with each example's decoded text"},
           {"samples", "examples to show of each set; 2 by default", "N"}},
          run_data_command};
}

}  // namespace pptrain
