#include <iostream>

#include "command.hpp"
#include "pptrain/architecture/model_shards.hpp"
#include "pptrain/architecture/model_spec.hpp"
#include "pptrain/text/tokenizer.hpp"

namespace pptrain {
namespace {

void run_fetch_command(const Arguments& arguments) {
  const auto files = open_model(arguments.config().model.path);
  const fs::path config_json = config_json_of(*files);
  read_model_spec(config_json);  // an unsupported model is refused before its weights are downloaded
  for (const char* name : tokenizer_file_names) files->find(name);
  for (const char* name : companion_file_names) files->find(name);
  files->find(tool_template_file);
  ModelShards(*files).open_all();
  std::cout << config_json.parent_path().string() << '\n';
}

}  // namespace

Command fetch_command() {
  return {"fetch", "fetch CONFIG", "download the model, and print its folder", {}, run_fetch_command};
}

}  // namespace pptrain
