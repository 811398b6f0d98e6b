#include <iostream>

#include "command.hpp"

namespace pptrain {

Command keys_command() {
  return {"keys", "keys", "list every config key", {}, [](const Arguments&) { std::cout << config_reference(); }};
}

}  // namespace pptrain
