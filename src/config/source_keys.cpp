#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>

#include "keys.hpp"
#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

void read_column(DataSource& source, const Value& value) {
  constexpr std::array fields{"messages",       "tools",   "system",   "text",       "instruction", "input",
                              "output",         "history", "prompt",   "completion", "input_ids",   "labels",
                              "attention_mask", "chosen",  "rejected", "context",    "reasoning"};
  const std::string field = value.key.substr(value.key.rfind('.') + 1);
  if (std::ranges::count(fields, field) == 0) {
    refuse("{}: {} names no field of pptrain's. Put one of {} on the left, and your column on the right", value.origin,
           value.key, fmt::join(fields, ", "));
  }
  source.columns[field] = value.text();
}

nlohmann::json json_of(const Value& value) {
  switch (value.kind) {
    case Value::Kind::text:
      return value.spelling;
    case Value::Kind::integer:
      return value.whole;
    case Value::Kind::real:
      return value.number;
    case Value::Kind::boolean:
      return value.boolean();
    case Value::Kind::list: {
      nlohmann::json items = nlohmann::json::array();
      for (const Value& item : value.items) items.push_back(json_of(item));
      return items;
    }
    default:
      value.reject("text in quotes, a number, true, false or a list");
  }
}

void read_template_argument(DataSource& source, const Value& value) {
  constexpr std::string_view table = "template_arguments";
  std::string path = value.key.substr(value.key.find(table) + table.size());
  std::ranges::replace(path, '.', '/');
  nlohmann::json arguments = nlohmann::json::parse(source.template_arguments);
  try {
    arguments[nlohmann::json::json_pointer(path)] = json_of(value);
    source.template_arguments = arguments.dump();
  } catch (const nlohmann::json::exception&) {
    value.reject("a value in UTF-8, under a plain name");
  }
}

void read_split(DataSource& source, const Value& value) {
  const std::string text = value.text();
  const size_t bracket = text.find('[');
  source.split = text.substr(0, bracket);
  if (source.split == "auto") source.split.clear();
  if (bracket == std::string::npos) return;
  static const std::regex form(R"(\[(?:(-?\d{1,15})(%?))?:(?:(-?\d{1,15})(%?))?\])");
  const std::string slice = text.substr(bracket);
  std::smatch parts;
  if (!std::regex_match(slice, parts, form))
    value.reject(R"(a split with at most one slice, such as "train[:1000]" or "train[10%:20%]")");
  const auto bound = [&](int part) -> std::optional<SliceBound> {
    if (!parts[part].matched) return std::nullopt;
    const SliceBound found{std::stoll(parts.str(part)), parts.length(part + 1) > 0};
    if (found.percent && std::abs(found.value) > 100) value.reject("a slice of at most 100%");
    return found;
  };
  source.slice_begin = bound(1);
  source.slice_end = bound(3);
}

void read_file_type(DataSource& source, const Value& value) {
  source.file_type = value.choice<std::optional<FileType>>({{"auto", {}},
                                                            {"json", FileType::json},
                                                            {"csv", FileType::csv},
                                                            {"parquet", FileType::parquet},
                                                            {"arrow", FileType::arrow},
                                                            {"text", FileType::text}});
}

void read_record_form(DataSource& source, const Value& value) {
  source.format = value.choice<std::optional<RecordForm>>({{"auto", {}},
                                                           {"tokens", RecordForm::tokens},
                                                           {"messages", RecordForm::messages},
                                                           {"text", RecordForm::text},
                                                           {"sharegpt", RecordForm::sharegpt},
                                                           {"alpaca", RecordForm::alpaca},
                                                           {"completion", RecordForm::completion},
                                                           {"preference", RecordForm::preference}});
}

void read_long_examples(DataSource& source, const Value& value) {
  source.long_examples = value.choice<std::optional<LongExamples>>({{"auto", {}},
                                                                    {"cut", LongExamples::cut},
                                                                    {"drop", LongExamples::drop},
                                                                    {"split", LongExamples::split},
                                                                    {"refuse", LongExamples::refuse}});
}

}  // namespace

std::span<const Key<DataSource>> source_keys() {
  static const std::vector<Key<DataSource>> keys{
      {"path", "",
       "Required. A file, a folder, a glob, or [`hf://datasets/OWNER/NAME`](datasets.md). "
       "`[[data]]` and `[[eval_data]]` may each be repeated.",
       [](DataSource& s, const Value& v) { s.path = v.path(); }},
      {"split", R"("auto")",
       "Which files of a data set, a folder or a glob, such as `train`, `test` or `all`. `auto` takes a folder's "
       "training split "
       "for `[[data]]`, and its validation or else its test split for `[[eval_data]]`. A [slice](datasets.md#slices) "
       "may follow, as in `train[:1000]`.",
       read_split},
      {"subset", "", "Which of the `configs` in the data set's card. By default, the one that the card marks so.",
       [](DataSource& s, const Value& v) { s.subset = v.text(); }},
      {"name", "", "What reports and metrics call this set. By default, the last part of its path.",
       [](DataSource& s, const Value& v) { s.name = v.text(); }},
      {"eval_fraction", "0.0", "The share of this set that is held out for evaluation.",
       [](DataSource& s, const Value& v) { s.eval_fraction = v.fraction(); }},
      {"weight", "1.0", "How often an epoch goes through this set. With 0.5, each epoch takes another half.",
       [](DataSource& s, const Value& v) {
         s.weight = v.positive();
         if (s.weight > 1000) v.reject("at most 1000");
       }},

      {"file_type", R"("auto")",
       "`json`, `csv`, `parquet`, `arrow` or `text`. `auto` goes by each file's name and start.", read_file_type},
      {"format", R"("auto")",
       "`tokens`, `messages`, `text`, `sharegpt`, `alpaca`, `completion` or `preference`. `auto` goes by each record's "
       "fields.",
       read_record_form},
      {"columns.FIELD", "", R"(Your name for one of pptrain's fields, as in `columns.prompt = "question"`.)",
       read_column},
      {"ignore_fields", "[]",
       R"(Fields to train without, even if they would be read or refused. A turn's field is named with its role: `["images", "user.weight"]`.)",
       [](DataSource& s, const Value& v) {
         for (const Value& name : v.list()) s.ignored_fields.push_back(name.text());
       }},
      {"prompt_format", "", R"(Makes the prompt from a record's fields, as in `"Translate: {english}\n"`.)",
       [](DataSource& s, const Value& v) { s.formats["prompt"] = v.text(); }},
      {"completion_format", "", "Makes the completion in the same way.",
       [](DataSource& s, const Value& v) { s.formats["completion"] = v.text(); }},
      {"text_format", "", "Makes raw text in the same way.",
       [](DataSource& s, const Value& v) { s.formats["text"] = v.text(); }},

      {"as_chat", R"("auto")",
       "Whether Alpaca records, preference pairs of plain strings, and prompts with completions go through the chat "
       "template. `auto` does that for the first two if there is a template.",
       [](DataSource& s, const Value& v) { s.as_chat = v.boolean_or_auto(); }},
      {"chat_template", "",
       "A Jinja file or [`chatml`](tokens.md#chatml) to use in place of the model's chat template, or `model` for that "
       "one. `[[eval_data]]` inherits "
       "this, `as_chat` and the next three keys from the training data.",
       [](DataSource& s, const Value& v) { s.chat_template = v.path(); }},
      {"template_arguments.FIELD", "",
       "A variable for the chat template, as in `template_arguments.enable_thinking = false`. A record's "
       "`chat_template_kwargs` overrule it.",
       read_template_argument},
      {"reasoning", R"("field")",
       "An answer's reasoning goes to the template as a `field`, or `inline` into the answer as a `<think>` block. "
       "`drop` trains the answers without it.",
       [](DataSource& s, const Value& v) {
         s.reasoning = v.choice<Reasoning>(
             {{"field", Reasoning::field}, {"inline", Reasoning::inline_block}, {"drop", Reasoning::drop}});
       }},
      {"system_turn", R"("keep")",
       "`merge` puts a system prompt at the start of the first user turn, for templates that refuse or drop it.",
       [](DataSource& s, const Value& v) {
         s.merge_system = v.choice<bool>({{"keep", false}, {"merge", true}});
       }},
      {"train_on", R"("assistant")", "What is trained: each `assistant` turn or completion, the `last` one, or `all`.",
       [](DataSource& s, const Value& v) {
         s.train_on =
             v.choice<TrainOn>({{"assistant", TrainOn::assistant}, {"last", TrainOn::last}, {"all", TrainOn::all}});
       }},
      {"long_examples", R"("auto")",
       "What happens past `train.max_length`: `cut`, `drop`, `refuse`, or `split` for raw text. `auto` splits text "
       "files, and otherwise follows `train.long_examples`.",
       read_long_examples},
      {"bad_records", R"("refuse")", "`skip` leaves bad records out and counts them.",
       [](DataSource& s, const Value& v) {
         s.skip_bad_records = v.choice<bool>({{"refuse", false}, {"skip", true}});
       }},
      {"cache_dir", R"("auto")", "The folder for tokenized data. `auto` is `~/.cache/pptrain/tokens`.",
       [](DataSource& s, const Value& v) {
         if (!v.is("auto")) s.cache_dir = v.path();
       }},
      {"reading", R"("current")",
       "`legacy`, in any table, reads all of the job's data as pptrain did before it checked fields and splits. It is "
       "for continuing a run that began then.",
       [](DataSource& s, const Value& v) {
         s.legacy = v.choice<bool>({{"current", false}, {"legacy", true}});
       }},
  };
  return keys;
}

}  // namespace pptrain
