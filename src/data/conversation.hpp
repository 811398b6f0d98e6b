#pragma once

#include <deque>
#include <functional>

#include "fields.hpp"
#include "template_marks.hpp"

namespace pptrain {

struct ChatContent {
  std::string json;           ///< for ChatRenderer
  std::vector<bool> answers;  ///< for each assistant turn, whether it is trained
  bool trains_rest = false;   ///< whether what stands around the answers is
  std::string reasoning{};    ///< of the last answer, which the template must keep
};

/// Brings turns, in any of the spellings that data sets have, into the form that chat templates expect.
class Conversation {
 public:
  /// Takes the record's system prompt, history, tools, reasoning, template arguments and only_last.
  Conversation(const Fields& record, const DataSource& source);

  void add_turns(const Fields& record, const char* name, bool may_train = true);
  void add_exchange(std::string question, std::string answer);
  ChatContent finish(const std::function<const TemplateMarks&()>& marks);

 private:
  void add_history(const Fields& record);
  void add_turn(const Fields& turn, const std::string& prefix, bool may_train);
  void join_calls(const Fields& turn, const std::string& prefix, bool may_train, const Fields& message);
  void add_calls(const Fields& calls, const std::string& name, Fields& message);
  void link_result(Fields& message);
  void add_system_prompt();
  void merge_system_turn();
  void remove_template_marks(const TemplateMarks& marks);
  /// Returns that of the last answer, if it is trained.
  std::string place_reasoning();

  const DataSource& source_;
  std::string system_prompt_;
  std::string reasoning_;
  Fields tools_;
  Fields arguments_;
  bool only_last_;
  Fields messages_ = Fields::array();
  std::vector<bool> answers_;
  std::deque<Fields> open_calls_;  ///< the ids that wait for a result
  int calls_ = 0;
  size_t history_turns_ = 0;
  bool has_reasoning_field_ = false;
};

}  // namespace pptrain
