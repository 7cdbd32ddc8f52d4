#pragma once

#include <ctime>
#include <memory>
#include <optional>
#include <string>

#include "chat/templates/markup.h"
#include "checkpoint/config.h"
#include "engine/generator.h"
#include "server/default_seeds.h"
#include "server/grammars.h"
#include "server/json.h"
#include "server/metrics.h"
#include "server/open_requests.h"
#include "server/response_store.h"

namespace tandem::server {

// All that the protocols know about what they serve.
struct ServedModel {
  std::string name;
  std::string public_name;  // if `name` is a local path: what clients without the key see instead
  std::string model_path;
  std::string tokenizer_path;
  std::time_t created = std::time(nullptr);

  std::optional<Tokenizer> tokenizer;       // dummy weights may come without one
  std::unique_ptr<ChatFormat> chat_format;  // null for a base model
  std::vector<int32_t> end_tokens;          // beside those that the configs name
  Markup markup;
  SamplingParams chat_defaults;
  // JSON objects, or null: --preferred-sampling-params and --default-chat-template-kwargs.
  std::shared_ptr<const Json> preferred_sampling;
  std::shared_ptr<const Json> template_kwargs;
  bool auto_truncate = false;
  size_t max_queued = kDefaultQueuedSequences;

  std::unique_ptr<DefaultSeeds> default_seeds = std::make_unique<DefaultSeeds>();
  std::unique_ptr<Metrics> metrics = std::make_unique<Metrics>();
  std::unique_ptr<OpenRequests> open_requests = std::make_unique<OpenRequests>();
  std::unique_ptr<ResponseStore> responses = std::make_unique<ResponseStore>();
  std::unique_ptr<Generator> generator;  // goes before the above, which its thread uses
  // It refers to this model, which therefore stays where it is.
  std::unique_ptr<Grammars> grammars = std::make_unique<Grammars>([this] { return grammar_vocabulary(); });

  // Every token that ends a reply, from the model's configs and its tokenizer.
  [[nodiscard]] std::vector<int32_t> all_end_tokens() const;
  [[nodiscard]] GrammarVocabulary grammar_vocabulary() const;

  // Throws BadRequest if there is none.
  [[nodiscard]] const Tokenizer& require_tokenizer() const;

  // Empty without a tokenizer.
  [[nodiscard]] std::string_view token_bytes(int32_t token) const;
};

// Takes the keys of generation_config.json. Throws Error for a value out of range.
SamplingParams read_sampling_defaults(const Config& config);

}  // namespace tandem::server
