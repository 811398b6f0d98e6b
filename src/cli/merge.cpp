#include <iostream>

#include "command.hpp"
#include "pptrain/export/export.hpp"

namespace pptrain {
namespace {

void run_merge_command(const Arguments& arguments) {
  const Config config = arguments.config();
  if (arguments.flags.contains("original") && arguments.flags.contains("dequantized"))
    refuse("--original and --dequantized are both given. Keep one");
  MergeOptions options{arguments.adapter(config), arguments.required("output"), arguments.flags.contains("original"),
                       std::nullopt};
  if (const auto wanted = arguments.value_of("precision")) {
    for (const DType type : {DType::bf16, DType::f16, DType::f32}) {
      if (name_of(type) == *wanted) options.type = type;
    }
    if (!options.type) refuse("--precision is {}, but must be bf16, fp16 or fp32", *wanted);
  }
  merge_adapter(config.model, options);
  std::cout << options.output.string() << '\n';
}

}  // namespace

Command merge_command() {
  return {"merge",
          "merge CONFIG --output DIR",
          "write the model that was trained, for transformers; needs no GPU",
          {{"output", "a new folder", "DIR"},
           {"dequantized", "merge onto the rounded weights that the training saw, which is the default"},
           {"original", "merge onto the checkpoint's own weights instead"},
           {"precision", "bf16, fp16 or fp32; by default the checkpoint's own", "TYPE"},
           adapter_flag,
           other_weights_flag},
          run_merge_command};
}

}  // namespace pptrain
