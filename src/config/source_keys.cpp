#include <fmt/ranges.h>

#include <algorithm>

#include "keys.hpp"
#include "pptrain/core/error.hpp"

namespace pptrain {
namespace {

void read_column(DataSource& source, const Value& value) {
  constexpr std::array fields{"messages",  "tools",  "system",         "text",   "instruction",
                              "input",     "output", "history",        "prompt", "completion",
                              "input_ids", "labels", "attention_mask", "chosen", "rejected"};
  const std::string field = value.key.substr(value.key.rfind('.') + 1);
  if (std::ranges::count(fields, field) == 0) {
    refuse("{}: {} names no field of pptrain's. Put one of {} on the left, and your column on the right", value.origin,
           value.key, fmt::join(fields, ", "));
  }
  source.columns[field] = value.text();
}

void read_file_type(DataSource& source, const Value& value) {
  source.file_type = value.choice<std::optional<FileType>>({{"auto", {}},
                                                            {"json", FileType::json},
                                                            {"csv", FileType::csv},
                                                            {"parquet", FileType::parquet},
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
      {"path", "", "Required. A file, a folder or a glob. `[[data]]` and `[[eval_data]]` may each stand several times.",
       [](DataSource& s, const Value& v) { s.path = v.path(); }},
      {"name", "", "What reports and metrics call this set. By default, the last part of its path.",
       [](DataSource& s, const Value& v) { s.name = v.text(); }},
      {"eval_fraction", "0.0", "The share of this set that is held out for evaluation.",
       [](DataSource& s, const Value& v) { s.eval_fraction = v.fraction(); }},
      {"weight", "1.0", "How often an epoch goes through this set. With 0.5, each epoch takes another half.",
       [](DataSource& s, const Value& v) {
         s.weight = v.positive();
         if (s.weight > 1000) v.reject("at most 1000");
       }},

      {"file_type", R"("auto")", "`json`, `csv`, `parquet` or `text`. `auto` goes by each file's name and start.",
       read_file_type},
      {"format", R"("auto")",
       "`tokens`, `messages`, `text`, `sharegpt`, `alpaca`, `completion` or `preference`. `auto` goes by each record's "
       "fields.",
       read_record_form},
      {"columns.FIELD", "", R"(Your name for one of pptrain's fields, as in `columns.prompt = "question"`.)",
       read_column},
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
      {"chat_template", "", "A Jinja file to use in place of the model's chat template.",
       [](DataSource& s, const Value& v) { s.chat_template = v.path(); }},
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
  };
  return keys;
}

}  // namespace pptrain
