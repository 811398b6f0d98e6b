#include "hub_settings.hpp"

#include <pwd.h>
#include <unistd.h>

#include <fstream>
#include <regex>
#include <set>

#include <boost/algorithm/string/case_conv.hpp>
#include "pptrain/base/system.hpp"

namespace pptrain {
namespace {

std::optional<std::string> either(const char* variable, const char* older_variable) {
  return environment(variable) ? environment(variable) : environment(older_variable);
}

bool is_true(const std::optional<std::string>& value) {
  return std::set<std::string>{"1", "true", "yes", "on"}.contains(boost::to_lower_copy(value.value_or("")));
}

std::string expand_home(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  const std::string user = path.substr(1, end - 1);
  if (const auto home = environment("HOME"); home && user.empty()) return *home + path.substr(end);
  const passwd* account = user.empty() ? getpwuid(getuid()) : getpwnam(user.c_str());
  return account ? account->pw_dir + path.substr(end) : path;
}

/// Docker, systemd and .env files pass ~ and $NAME on as they are. As in Python, an unknown name stays.
fs::path expand_path(const std::string& path) {
  static const std::regex variable(R"(\$(?:(\w+)|\{([^}]*)\}))");
  std::string expanded;
  std::string rest = expand_home(path);
  for (std::smatch found; std::regex_search(rest, found, variable); rest = found.suffix()) {
    const char* value = std::getenv((found.str(1) + found.str(2)).c_str());
    expanded += found.prefix().str() + (value ? value : found.str());
  }
  return expanded + rest;
}

std::optional<std::string> read_token(const fs::path& home) {
  if (is_true(environment("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return std::nullopt;
  std::string token = either("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN").value_or("");
  std::erase_if(token, [](unsigned char letter) { return std::isspace(letter) != 0; });
  if (token.empty()) std::ifstream(expand_path(environment("HF_TOKEN_PATH").value_or(home / "token"))) >> token;
  return token.empty() ? std::nullopt : std::optional(token);
}

}  // namespace

HubSettings read_hub_settings() {
  const fs::path home =
      expand_path(environment("HF_HOME").value_or(environment("XDG_CACHE_HOME").value_or("~/.cache") + "/huggingface"));
  std::string endpoint = environment("HF_ENDPOINT").value_or("https://huggingface.co");
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  return {endpoint, expand_path(either("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE").value_or(home / "hub")),
          read_token(home), is_true(either("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"))};
}

}  // namespace pptrain
