#pragma once

#include <ctime>

#include "server/protocols/protocol.h"

namespace tandem::server::openai {

std::unique_ptr<Translation> read_completion(Json& body, const ServedModel& model, Generation& generation);
std::unique_ptr<Translation> read_chat(Json& body, const ServedModel& model, Generation& generation);

Json model_card(const ServedModel& model);
Json model_list(const ServedModel& model);

// OpenAI's error object, and a body that has it both under "error" and, as SGLang does, at the top.
Json error_object(const Failure& failure);
Json error(const Failure& failure);

// What completions and chats share: most options, and all of the reply around its choices.
class ChoiceTranslation : public Translation {
 public:
  [[nodiscard]] bool streamed() const final { return streamed_; }
  Json whole(std::span<const Sequence> sequences) final;
  std::vector<Json> events(size_t index, const Sequence& sequence, const Sent& sent) final;
  std::vector<Json> closing_events(std::span<const Sequence> sequences) final;
  std::vector<Json> keep_alive_events(size_t index, const Sequence& sequence, const Sent& sent) final;
  std::vector<Json> failure_events(const Failure& failure) final;

 protected:
  ChoiceTranslation(const Field& body, const ServedModel& model, std::string_view id_prefix, std::string_view object);

  // Sets the completion's id, and its limit from max_tokens or max_completion_tokens.
  void read_length(const Field& body, Completion& completion) const;

  // The protocol's own fields of a choice, for the part of the sequence after `sent`.
  virtual Json choice(size_t index, const Sequence& sequence, const Sent& sent) = 0;
  // Those of a streamed choice that adds nothing.
  virtual Json empty_choice(size_t index) = 0;

  [[nodiscard]] const ServedModel& model() const { return model_; }
  // Differs for any two tokens, also where they are no text.
  [[nodiscard]] std::string token_label(int32_t token) const;

 private:
  [[nodiscard]] Json envelope(Json choices) const;
  [[nodiscard]] Json usage(std::span<const Sequence> sequences) const;
  Json full_choice(size_t index, const Sequence& sequence, const Sent& sent);

  const ServedModel& model_;
  std::string id_;
  std::string_view object_;
  std::time_t created_ = std::time(nullptr);
  bool streamed_;
  bool closing_usage_;
  bool running_usage_;
};

}  // namespace tandem::server::openai
