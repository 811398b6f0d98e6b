#include <algorithm>
#include <boost/program_options.hpp>
#include <iostream>

#include "command.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/runtime/versions.hpp"

namespace pptrain {
namespace {

namespace options = boost::program_options;

void print_help(const std::vector<Command>& commands, const Command& chosen,
                const options::options_description& described) {
  const bool general = chosen.name.empty();
  if (general)
    std::cout << "pptrain fine-tunes a language model with QLoRA, split into pipeline stages across GPUs.\n\n";
  for (const Command& command : commands) {
    if (general || command.name == chosen.name)
      std::cout << fmt::format("  pptrain {:<29}{}\n", command.usage, command.summary);
  }
  std::cout << '\n' << described;
  if (!general) return;
  std::cout << "\n`pptrain COMMAND --help` lists a command's own options. On several GPUs, start one rank for each:\n"
               "  mpirun -np 4 pptrain job.toml\n"
               "Exit status: 0 done, 2 refused, 75 stopped by a signal and saved, 1 failed.\n";
}

options::variables_map parse(const std::vector<std::string>& words, options::options_description described) {
  described.add_options()("CONFIG", options::value<std::string>());
  options::variables_map values;
  try {
    options::store(options::command_line_parser(words)
                       .options(described)
                       .positional(options::positional_options_description().add("CONFIG", 1))
                       .run(),
                   values);
  } catch (const options::too_many_positional_options_error&) {
    refuse("expected a command and one CONFIG, with --set before each key=value. See `pptrain --help`");
  } catch (const options::error& error) {
    refuse("{}. See `pptrain --help`", error.what());
  }
  return values;
}

void run(std::vector<std::string> words) {
  const std::vector commands{train_command(),  plan_command(),   data_command(),   fetch_command(),
                             doctor_command(), bench_command(),  eval_command(),   sample_command(),
                             merge_command(),  export_command(), import_command(), keys_command()};
  const auto named = words.empty() ? commands.end() : std::ranges::find(commands, words.front(), &Command::name);
  const Command& command = named == commands.end() ? commands.front() : *named;
  if (named != commands.end()) words.erase(words.begin());

  options::options_description described("Options", 110);
  described.add_options()("help,h", "show this help")("version",
                                                      "show the commit, and the versions of CUDA, NCCL and MPI")(
      "set", options::value<std::vector<std::string>>()->value_name("table.key=value"),
      "override a key of CONFIG; may be repeated");
  for (const Flag& flag : command.flags) {
    if (flag.value_name) {
      described.add_options()(flag.name, options::value<std::string>()->value_name(flag.value_name), flag.help);
    } else {
      described.add_options()(flag.name, flag.help);
    }
  }
  const options::variables_map values = parse(words, described);
  if (values.count("help") > 0) return print_help(commands, command, described);
  if (values.count("version") > 0) return void(std::cout << versions() << '\n');

  Arguments arguments;
  if (values.count("CONFIG") > 0) arguments.config_file = values["CONFIG"].as<std::string>();
  if (values.count("set") > 0) arguments.overrides = values["set"].as<std::vector<std::string>>();
  for (const Flag& flag : command.flags) {
    if (values.count(flag.name) > 0) arguments.flags[flag.name] = values[flag.name].as<std::string>();
  }
  command.run(arguments);
  if (!std::cout.flush()) fail("cannot write to standard output");
}

}  // namespace

Config Arguments::config() const {
  if (!config_file) refuse("name a config file, as in `pptrain configs/quickstart.toml`. See `pptrain --help`");
  return load_config(*config_file, overrides);
}

}  // namespace pptrain

int main(int count, char** words) {
  try {
    pptrain::run({words + 1, words + count});
    return 0;
  } catch (const std::exception& error) {
    pptrain::log("pptrain: error: {}", error.what());
    return pptrain::exit_status_of(error);
  }
}
