#pragma once

// Reading the fields of a record. A `prefix` such as "messages[2]." tells where the object stands, for messages.

#include <nlohmann/json.hpp>

#include "pptrain/config/data_source.hpp"

namespace pptrain {

/// Keeps the order of keys, in which templates print tools and their arguments.
using Fields = nlohmann::ordered_json;
using FieldNames = std::initializer_list<const char*>;

/// `what` starts the message if the text is not JSON.
Fields parse_fields(std::string_view json, std::string_view what);
/// Adds the fields that data.columns and the format strings make.
void add_mapped_fields(const DataSource& source, Fields& record);

/// Null if the field is missing.
const Fields& value_of(const Fields& object, const char* name);
/// The first of `names` that is there and not null, or else the first of all.
const char* first_present(const Fields& object, FieldNames names);
bool has_any(const Fields& object, FieldNames names);
const std::string& string_of(const Fields& object, const char* name, std::string_view prefix = "");
/// A string, or a number as its digits.
std::string text_of(const Fields& object, const char* name, std::string_view prefix = "");
/// The same, but empty where the field is missing.
std::string optional_text_of(const Fields& object, const char* name);
/// A string is taken to hold JSON, as it does in a CSV cell or a tool call's arguments.
Fields unpacked(const Fields& object, const char* name, std::string_view prefix = "");
/// "It has the fields a, b"
std::string describe_fields(const Fields& record);

}  // namespace pptrain
