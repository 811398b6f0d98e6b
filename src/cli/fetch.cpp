#include <iostream>

#include "command.hpp"
#include "pptrain/architecture/model_shards.hpp"
#include "pptrain/architecture/model_spec.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/run/data_commits.hpp"
#include "pptrain/text/tokenizer.hpp"

namespace pptrain {
namespace {

void run_fetch_command(const Arguments& arguments) {
  const Config config = arguments.config();
  const auto files = open_model(config.model.path);
  const fs::path config_json = config_json_of(*files);
  read_model_spec(config_json);  // an unsupported model is refused before its weights are downloaded
  const std::vector<fs::path> data_folders = fetch_data(config, stored_data_commits(config));
  for (const char* name : tokenizer_file_names) files->find(name);
  for (const char* name : companion_file_names) files->find(name);
  files->find(tool_template_file);
  ModelShards(*files).open_all();
  std::cout << config_json.parent_path().string() << '\n';
  for (const fs::path& folder : data_folders) log("The data is in {}", folder.string());
}

}  // namespace

Command fetch_command() {
  return {
      "fetch", "fetch CONFIG", "download the model and the data, and print the model's folder", {}, run_fetch_command};
}

}  // namespace pptrain
