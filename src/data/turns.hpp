#pragma once

#include "field_rules.hpp"

namespace pptrain {

/// ShareGPT's turn whose text is the JSON of tool calls.
inline constexpr std::string_view calling_role = "function_call";

/// "system", "user", "assistant", "tool" or `calling_role`.
std::string_view role_of(const Fields& turn, const std::string& prefix = "");
bool is_answer(const Fields& turn, const std::string& prefix = "");
const char* content_name(const Fields& turn);

/// A turn or a list of them, also as the text of a CSV cell.
bool holds_turns(const Fields& value);
/// Takes a field's turns, as a list. Each is left with only its role, its content, its calls, `weight`,
/// `reasoning_content` and strings for the template.
Fields take_turns(FieldSet& record, const char* name, const DataSource& source, UnusedFields& unused);
/// Null if it has none, or data.reasoning drops it.
Fields take_reasoning(FieldSet& fields, const DataSource& source);

}  // namespace pptrain
