#pragma once

#include "pptrain/data/dataset.hpp"
#include "pptrain/text/chat.hpp"
#include "record_forms.hpp"
#include "record_reader.hpp"

namespace pptrain {

/// What became of one record.
struct Encoded {
  Example example;
  std::optional<Example> rejected;  ///< of a preference pair
  std::string_view form;
  UnusedFields unused;
  bool is_document = false;  ///< raw text, which may be split anywhere
  bool is_chat = false;
  std::string fault;
  bool blames_record = true;  ///< if not, skipping the record would not help
};

/// What the records of one set are tokenized with.
struct EncoderSetup {
  const DataSource& source;
  LazyTokenizer tokenizer;
  int vocabulary;
  std::optional<std::string> own_template;
  std::string date;
  PythonPool& pythons;

  ChatTemplates templates() const;
  /// Of all its templates together.
  std::string template_text() const;
};

/// Turns records into examples. One thread may use it.
class RecordEncoder {
 public:
  explicit RecordEncoder(EncoderSetup setup) : setup_(std::move(setup)) {}

  /// One result for each record. Chats go to Python together, which saves most of the waiting.
  std::vector<Encoded> encode(std::span<const Record> records);

 private:
  const Tokenizer& tokenizer() const;
  bool has_template() const;
  ChatRenderer& renderer();
  const TemplateMarks& marks();
  Content content_in(const Record& record);
  bool ends_in_terminator(std::string_view text);
  Example encode_plain(const PlainContent& plain, Passage passage);
  Example encode_chat(const ChatContent& chat, const RenderedChat& rendered) const;
  Example labelled(Encoding encoding, bool all) const;

  EncoderSetup setup_;
  std::unique_ptr<ChatRenderer> renderer_;
  std::optional<TemplateMarks> marks_;
  std::optional<std::vector<std::string>> added_tokens_;
};

}  // namespace pptrain
