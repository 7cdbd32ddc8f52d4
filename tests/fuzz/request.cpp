// A body, for every route that takes one, through to its reply.

#include "chat/templates/deepseek_v4_format.h"
#include "fuzz/target.h"
#include "server/admin.h"
#include "server/protocols/anthropic.h"
#include "server/protocols/native.h"
#include "server/protocols/openai.h"
#include "server/protocols/responses.h"
#include "support/toy_text.h"

namespace tandem::server {
namespace {

// Answers at once, by repeating up to three tokens of the prompt.
class Parrot final : public Generator {
 public:
  [[nodiscard]] const ModelInfo& info() const override { return info_; }
  [[nodiscard]] EngineStats stats() const override { return {}; }
  Activity activity() override { return {}; }
  void flush_cache() override {}

  CancelFlag submit(Request request, EventSink sink) override {
    const int length = static_cast<int>(request.prompt.size());
    const auto score = [&](int position) {
      const int32_t token = request.prompt[position % length];
      return TokenScore{token, -1, {static_cast<size_t>(request.top_logprobs), {token, -1.0F}}};
    };
    Event event;
    for (int i = request.score_prompt_from.value_or(length); i < length; ++i) event.prompt_scores.push_back(score(i));
    const int count = std::min(request.sampling.max_new_tokens, 3);
    for (int i = 0; i < std::max(count, 1); ++i) {
      if (count > 0) event.token = score(i);
      event.finish = i + 1 >= count ? Finish::kLength : Finish::kNotYet;
      if (!sink(std::exchange(event, {}))) break;
    }
    return std::make_shared<std::atomic<bool>>(false);
  }

 private:
  ModelInfo info_{"Toy", "toy", 260, 2000, {256}, 2000, 1};
};

std::unique_ptr<ServedModel> make_model(bool deepseek) {
  auto model = std::make_unique<ServedModel>();
  model->name = "toy";
  model->max_queued = 8;
  model->generator = std::make_unique<Parrot>();
  // Grammars compile in other processes, where the fuzzer sees nothing.
  model->grammars = std::make_unique<Grammars>([]() -> GrammarVocabulary { fail("left out"); });
  test::load_toy_text(*model);
  if (deepseek) model->chat_format = std::make_unique<DeepseekV4Format>(DeepseekV4Format::Release::k0731);
  model->markup = choose_markup(model->chat_format.get(), nullptr, "auto", deepseek ? "auto" : "kimi_k2");
  return model;
}

void try_route(const ServedModel& model, std::string_view body, const std::function<void(const Call&)>& route) try {
  route({{.body = std::string(body)}, model, openai::error, [] {}});
} catch (const BadRequest&) {
  return;
} catch (const Overloaded&) {
  return;
}

auto generating(RequestReader read) {
  return [read](const Call& call) { ensure(generate_reply(call, read)->poll().value().last, "the reply is whole"); };
}

}  // namespace
}  // namespace tandem::server

void fuzz(std::string_view input) {
  using namespace tandem::server;
  static const auto kJinja = make_model(false);
  static const auto kDeepseek = make_model(true);
  for (const RequestReader read : {native::read_generate, openai::read_completion, openai::read_chat}) {
    try_route(*kJinja, input, generating(read));
  }
  for (const RequestReader read : {openai::read_chat, anthropic::read_message, responses::read_response})
    try_route(*kDeepseek, input, generating(read));
  for (const auto route : {operations::tokenize, operations::detokenize, operations::abort_request})
    try_route(*kJinja, input, route);
}
