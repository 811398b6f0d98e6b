#include "prepared_set.hpp"

#include "data_files.hpp"
#include "pptrain/base/activity.hpp"
#include "pptrain/base/json.hpp"
#include "set_tokenizer.hpp"
#include "token_cache.hpp"

namespace pptrain {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SetReport, file_types, forms, records, chats, pairs, cut, dropped, split,
                                   without_targets, skipped, longest, targets, lost_targets, first_skipped_file,
                                   first_skipped, unused_fields)

namespace {

// Less is tokenized in about the time that loading the tokenizer takes, and would only litter the cache.
constexpr int64_t smallest_cached_set = mebibyte;

void add_text(std::string_view text, Digest& digest) { digest.add_number(text.size()).add(text); }

void add_content(const fs::path& path, Digest& digest) {
  const File file(path, File::Mode::read);
  const int64_t size = file.size();
  std::vector<std::byte> bytes;
  digest.add_number(size);
  for (int64_t at = 0; at < size; at += mebibyte) {
    bytes.resize(std::min(mebibyte, size - at));
    file.read(at, bytes);
    digest.add(bytes);
    note_progress();
  }
}

/// It downloads nothing, since records of ids need no tokenizer.
std::string digest_of_tokenizer(ModelFiles& model) {
  Digest digest;
  add_content(config_json_of(model), digest);
  add_text(model.revision(), digest);
  std::vector<const char*> names{tool_template_file};
  names.insert(names.end(), tokenizer_file_names.begin(), tokenizer_file_names.end());
  for (const char* name : names) {
    if (const auto path = model.find_local(name)) add_content(*path, digest.add(name));
  }
  return digest.hex();
}

/// Every key of the table counts but those that cannot change an example, so that a new key is safe by default.
void add_options(const Config& config, const std::string& table, Digest& digest) {
  constexpr std::array<std::string_view, 6> harmless{"path",   "name",      "eval_fraction",
                                                     "weight", "cache_dir", "chat_template"};
  for (const auto& [name, value] : config.given) {
    if (!name.starts_with(table + ".")) continue;
    const std::string key = name.substr(table.size() + 1);
    if (std::ranges::count(harmless, key) == 0) add_text(value, digest.add(key));
  }
  digest.add_number(config.train.max_length);
}

std::string digest_of_set(const NamedSet& set, const Config& config, const EncoderSetup& setup) {
  Digest digest;
  static const std::string program = [] {  // no version number to forget
    Digest content;
    add_content("/proc/self/exe", content);
    return content.hex();
  }();
  digest.add(program);
  add_options(config, set.table, digest);
  add_text(setup.own_template.value_or(""), digest.add_number(setup.vocabulary));
  // These may come from another table.
  const DataSource& source = set.source;
  add_text(source.template_arguments, digest.add_number(source.as_chat.has_value()).add_number(source.as_chat == true));
  digest.add_number(source.merge_system).add_number(source.reasoning).add_number(source.legacy);
  for (const fs::path& file : set.files) {
    add_content(file, digest.add_number(type_by_extension(file).value_or(FileType::json)));
  }
  return digest.hex();
}

/// None if the file is damaged, or was made for another date.
std::optional<PreparedSet> read_set(std::shared_ptr<const File> file, const EncoderSetup& setup) {
  PreparedSet set;
  set.file = std::move(file);
  Digest digest;
  const auto ending = scan_examples(*set.file, [&](const ExampleView& example, int64_t offset) {
    set.places.push_back({offset, static_cast<int32_t>(example.length()), static_cast<int32_t>(example.targets())});
    digest.add_number(example.length()).add(std::as_bytes(example.tokens)).add(std::as_bytes(example.labels));
  });
  if (!ending) return std::nullopt;
  const Json notes = parse_json(*ending);
  set.used_date = !notes.at("date").is_null();
  if (set.used_date && notes.at("date") != setup.date) return std::nullopt;
  set.report = notes.at("report");
  set.digest = digest.hex();
  return set;
}

std::vector<fs::file_time_type> times_of(const std::vector<fs::path>& files) {
  std::vector<fs::file_time_type> times;
  times.reserve(files.size());
  std::error_code gone;
  for (const fs::path& file : files) times.push_back(fs::last_write_time(file, gone));
  return times;
}

}  // namespace

PreparedSet prepare_set(const NamedSet& set, const Config& config, ModelFiles& model, const EncoderSetup& setup) {
  note_progress("reading and tokenizing " + set.source.path.string());
  const bool worth_keeping = total_size(set.files).value_or(0) >= smallest_cached_set;
  TokenCache cache = worth_keeping ? TokenCache(set.source.cache_dir) : TokenCache::scratch();
  const auto times = times_of(set.files);
  const std::string content = cache.keeps() ? digest_of_set(set, config, setup) : "";
  const auto current_key = [&] { return cache.keeps() ? content + digest_of_tokenizer(model) : ""; };
  const std::string key = current_key();
  if (const auto file = cache.keeps() ? cache.find(key) : nullptr) {
    if (auto found = read_set(file, setup)) {
      found->from_cache = true;
      return std::move(*found);
    }
  }

  const fs::path& draft = cache.start_draft();
  ExampleWriter writer(draft);
  const auto written = std::make_shared<const File>(draft, File::Mode::read);
  if (!cache.keeps()) fs::remove(draft);  // at once, so that a job that is killed leaves nothing
  const SetReport report = tokenize_set(set.files, setup, config.train.max_length, writer);
  const bool used_date = report.chats > 0 && setup.template_text().find("strftime_now") != std::string::npos;
  writer.finish(Json{{"report", report}, {"date", used_date ? Json(setup.date) : Json()}}.dump());
  auto made = read_set(written, setup);
  if (!made) fail("{} does not hold what was just written to it. Check the disk", draft.string());
  // A file that was edited meanwhile no longer has the content that the key stands for.
  if (!cache.keeps() || times != times_of(set.files)) return std::move(*made);
  cache.publish_draft(model.revision().empty() ? key : current_key());  // the Hub's tokenizer may have come meanwhile
  return std::move(*made);
}

}  // namespace pptrain
