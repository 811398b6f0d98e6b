#include "pptrain/text/chat.hpp"

#include "chat_helper_source.hpp"
#include "pptrain/core/system.hpp"
#include "pptrain/formats/json.hpp"
#include "subprocess.hpp"

namespace pptrain {
namespace {

/// Python would import from the working directory, where a user's json.py could stand.
std::vector<std::string> python_command(const std::string& python, std::string_view program) {
  return {python, "-c", "import sys; sys.path = [p for p in sys.path if p]; exec(sys.argv[1])", std::string(program)};
}

Json answer_of(Subprocess& helper, std::string_view question) {
  const auto line = helper.ask(question);
  if (!line) fail("the Python process that runs the chat template ended. Check that the machine has memory left");
  Json answer = Json::parse(*line);
  if (answer.contains("error")) refuse("{}", answer.at("error").get<std::string>());
  return answer;
}

}  // namespace

std::string find_python_with_jinja() {
  const auto chosen = environment("PPTRAIN_PYTHON");
  for (const std::string& python : chosen ? std::vector{*chosen} : std::vector<std::string>{"python3", build_python}) {
    Subprocess probe(python_command(python, "import importlib.util as u; input(); print(bool(u.find_spec('jinja2')))"));
    if (probe.ask("") == "True\n") return python;
  }
  refuse(
      "chat data needs Python 3 with jinja2, and {} has none. Run `pip install jinja2`, or set PPTRAIN_PYTHON to a "
      "Python that has it",
      chosen.value_or("python3"));
}

ChatRenderer::ChatRenderer(const Tokenizer& tokenizer) {
  const TokenizerSettings& settings = tokenizer.settings();
  if (!settings.chat_template) {
    refuse(
        "the model has no chat template. Use its instruct version, put a chat_template.jinja into its folder, or "
        "give records of text");
  }
  static const std::string python = find_python_with_jinja();
  helper_ = std::make_unique<Subprocess>(python_command(python, chat_helper_source));
  const Json setup{{"template", *settings.chat_template},
                   {"variables", settings.special_tokens},
                   {"added_tokens", tokenizer.added_tokens()}};
  answer_of(*helper_, setup.dump());
}

ChatRenderer::~ChatRenderer() = default;

RenderedChat ChatRenderer::render(std::string_view record) {
  const Json answer = answer_of(*helper_, record);
  RenderedChat chat;
  bool trained = false;
  for (const Json& part : answer.at("parts")) {
    const size_t begin = chat.text.size();
    chat.text += part.get_ref<const std::string&>();
    if (trained) chat.trained.push_back({begin, chat.text.size()});
    trained = !trained;
  }
  return chat;
}

}  // namespace pptrain
