#pragma once

// Reading the fields of a record. A `prefix` such as "messages[2]." tells where the object stands, for messages.

#include <nlohmann/json.hpp>

#include "pptrain/config/data_source.hpp"

namespace pptrain {

/// Keeps the order of keys, in which templates print tools and their arguments.
using Fields = nlohmann::ordered_json;
using FieldNames = std::initializer_list<const char*>;

/// `what` starts the message if the text is not JSON. An integer past 64 bits is kept as a binary value of its digits.
Fields parse_fields(std::string_view json, std::string_view what);
/// Rounds those to doubles, for the legacy reading.
void round_long_integers(Fields& value);
/// As `dump`, but with the digits of long integers.
std::string json_text(const Fields& value);
/// Adds the fields that data.columns and the format strings make. Returns the fields that went into them, with a dot
/// after those of which only a part did.
std::vector<std::string> add_mapped_fields(const DataSource& source, Fields& record);

/// Null if the field is missing.
const Fields& value_of(const Fields& object, const char* name);
/// The first of `names` that is there and not null, or else the first of all.
const char* first_present(const Fields& object, FieldNames names);
bool has_any(const Fields& object, FieldNames names);
void require_fields(const Fields& record, FieldNames names);
const std::string& string_of(const Fields& object, const char* name, std::string_view prefix = "");
bool is_text(const Fields& value);
/// A string, or a number as its digits.
std::string text_of(const Fields& object, const char* name, std::string_view prefix = "");
/// The same, but empty where the field is missing.
std::string optional_text_of(const Fields& object, const char* name);
/// A string is taken to hold JSON, as it does in a CSV cell or a tool call's arguments.
Fields unpacked(const Fields& object, const char* name, std::string_view prefix = "");
/// "It has the fields a, b"
std::string describe_fields(const Fields& record);

std::string_view trimmed(std::string_view text);
std::string_view trimmed_end(std::string_view text);

}  // namespace pptrain
