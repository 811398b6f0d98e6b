#pragma once

#include "fields.hpp"

namespace pptrain {

struct ChatContent {
  std::string json;           ///< for ChatRenderer
  std::vector<bool> answers;  ///< for each assistant turn, whether it is trained
  bool trains_rest = false;   ///< whether what stands around the answers is
};

bool is_answer(const Fields& turn, const std::string& prefix);

/// Brings turns, in any of the spellings that data sets have, into the form that chat templates expect.
class Conversation {
 public:
  /// Takes the record's own system prompt, tools and only_last.
  Conversation(const Fields& record, const DataSource& source);

  void add_turns(const Fields& record, const char* name, bool may_train = true);
  void add_exchange(std::string question, std::string answer);
  ChatContent finish();

 private:
  void add_turn(const Fields& turn, const std::string& prefix, bool may_train);
  void add_calls(const Fields& calls, const std::string& name, Fields& message);
  void link_result(Fields& message);
  void add_system_prompt();
  void merge_system_turn();

  const DataSource& source_;
  std::string system_prompt_;
  Fields tools_;
  bool only_last_;
  Fields messages_ = Fields::array();
  std::vector<bool> answers_;
  std::vector<Fields> open_calls_;  ///< the ids that wait for a result
  int calls_ = 0;
};

}  // namespace pptrain
