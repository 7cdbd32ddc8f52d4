#include "cli/serve.h"

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "checkpoint/model_files.h"
#include "cli/shutdown.h"
#include "cli/startup.h"
#include "engine/engine.h"
#include "models/chat_defaults.h"
#include "server/api.h"
#include "server/protocols/chat.h"
#include "tokenizer/end_tokens.h"

namespace tandem {
namespace {

void load_text_side(const Settings& settings, const ResolvedModel& source, server::ServedModel& model) {
  const ResolvedModel text = find_tokenizer(settings, source);
  model.tokenizer_path = text.name;
  const ChatDefaults defaults = chat_defaults_of(source.path);
  const bool optional = settings.engine.dummy_weights && !settings.tokenizer;
  if (optional && !has_tokenizer(text.path)) {
    log::warning("{} has no tokenizer.json, so prompts must be token ids and replies have no text", text.name);
  } else {
    model.tokenizer = Tokenizer::load(text.path);
    model.end_tokens = end_of_turn_tokens(defaults.end_of_turn, *model.tokenizer);
  }
  model.chat_format = load_chat_format(text.path, settings.chat_template);
  if (!model.chat_format && settings.tokenizer) model.chat_format = load_chat_format(source.path);
  model.markup = choose_markup(model.chat_format.get(), model.tokenizer ? &*model.tokenizer : nullptr,
                               settings.reasoning_parser, settings.call_parser);
  if (const CallMarkup* calls = model.markup.calls; model.chat_format) {
    log::info(
        "Chats: reasoning is {}parsed; tool calls are {}", model.markup.reasoning ? "" : "not ",
        calls != nullptr ? fmt::format("parsed as {}", calls->names.substr(0, calls->names.find(' '))) : "not parsed");
  }
  if (settings.model_sampling_defaults) model.chat_defaults = server::read_sampling_defaults(defaults.sampling);
}

void set_request_defaults(const Settings& settings, server::ServedModel& model) {
  const auto parsed = [](const std::string& text) {
    return text.empty() ? nullptr : std::make_shared<const server::Json>(server::parse_object(text));
  };
  model.preferred_sampling = parsed(settings.preferred_sampling);
  model.template_kwargs = parsed(settings.template_kwargs);
  model.default_seeds =
      std::make_unique<server::DefaultSeeds>(settings.engine.random_seed, settings.engine.deterministic);
  server::check_preferred_sampling(model);
}

// A folder's own name, which says nothing of where it lies.
std::string last_component(const std::filesystem::path& path) {
  const std::filesystem::path whole = std::filesystem::absolute(path).lexically_normal();
  return (whole.has_filename() ? whole : whole.parent_path()).filename();
}

void load(const Settings& settings, server::ServedModel& model) {
  set_request_defaults(settings, model);
  const ResolvedModel source = find_model(settings);
  model.name = settings.served_name.value_or(source.name);
  if (std::error_code ignored; std::filesystem::exists(model.name, ignored))
    model.public_name = last_component(model.name);
  model.model_path = source.name;
  model.auto_truncate = settings.auto_truncate;
  if (settings.max_queued) model.max_queued = *settings.max_queued;
  load_text_side(settings, source, model);
  server::check_template_kwargs(model);
  model.generator = start_engine(engine_options(settings, source), shutdown::report_fault);
  server::check_preferred_sampling(model);  // again, now that the vocabulary is known
}

std::string request_to_try(const std::string& url, const server::ServedModel& model, bool needs_key) {
  std::string_view route = "/generate";
  std::string_view body = R"({"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 8}})";
  if (model.tokenizer && model.chat_format) {
    route = "/v1/chat/completions";
    body = R"({"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 64})";
  } else if (model.tokenizer) {
    body = R"({"text": "The sky is blue because", "sampling_params": {"max_new_tokens": 32}})";
  }
  return fmt::format("curl {}{} -H 'Content-Type: application/json'{} -d '{}'", url, route,
                     needs_key ? " -H 'Authorization: Bearer YOUR_KEY'" : "", body);
}

}  // namespace

void serve(const Settings& settings) {
  shutdown::catch_signals();
  raise_open_file_limit();
  server::ServedModel model;
  server::Api api(settings.host, settings.port, {settings.api_key, settings.origins, settings.hosts});
  review_flags(settings);
  log::info("Listening on {} port {}; requests get 503 until the model is loaded", settings.host, api.http().port());
  load(settings, model);

  shutdown::Cause cause = shutdown::wait([&] {
    api.open(model);
    log::info("The server is fired up and ready to roll!");
    log::info("Try: {}", request_to_try(api.http().local_url(), model, settings.api_key.has_value()));
    log::info("Or open {}/ in a browser, for a chat and a live view", api.http().local_url());
  });
  if (cause.signal == SIGTERM) {
    cause = shutdown::wait([&] {
      api.http().drain(shutdown::end_wait);
      log::info("Finishing the open requests; another signal stops at once");
    });
  }
  if (cause.fault) {
    api.http().stop("The engine cannot go on: " + *cause.fault);
    std::_Exit(EXIT_FAILURE);  // its thread may be stuck, and its destructor would wait for that
  }
  log::info("Stopping");
  api.http().stop("The server is stopping");
}

}  // namespace tandem
