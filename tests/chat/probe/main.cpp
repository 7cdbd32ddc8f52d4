// Lets the Python tests call the text library. Each input line is a JSON command, answered by one line of JSON.

#include <exception>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>

#include "base/error.h"
#include "chat/templates/chat_format.h"
#include "chat/templates/markup.h"
#include "chat/templates/prompt.h"
#include "tokenizer/sources.h"
#include "tokenizer/token_classes.h"
#include "tokenizer/tokenizer.h"
#include "tokenizer/utf8.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

class Probe {
 public:
  Json run(const Json& command) {
    const std::string name = command.at("command");
    if (name == "load_tokenizer") {
      const std::filesystem::path folder = command.at("folder").get<std::string>();
      tokenizer_ = std::make_unique<Tokenizer>(Tokenizer::load(folder));
      steps_ = load_vocabulary(folder).steps;
      return {{"vocab_size", tokenizer_->vocab_size()}, {"eos", tokenizer_->eos_token_id().value_or(-1)}};
    }
    if (name == "load_chat") {
      const std::string file = command.value("template", "");
      format_ = load_chat_format(command.at("folder").get<std::string>(),
                                 file.empty() ? std::nullopt : std::make_optional(file));
      markup_ = choose_markup(format_.get(), tokenizer_.get(), "auto", "auto");
      return format_ != nullptr;
    }
    if (name == "render") return format_->render(command.at("request"));
    if (name == "prompt") {
      const Prompt prompt = build_prompt(*format_, *tokenizer_, markup_, command.at("request"));
      if (command.value("count_only", false)) return prompt.tokens.size();
      return {{"text", prompt.text}, {"tokens", prompt.tokens}};
    }
    if (name == "token_classes") return token_classes(*tokenizer_);
    if (name == "decode") return tokenizer_->decode(command.at("ids").get<std::vector<int32_t>>(), command.at("skip"));

    const std::string text = command.at("text");
    if (name == "encode") return tokenizer_->encode(text, command.at("add_special_tokens"));
    if (name == "nfc") return utf8::nfc(text);
    ensure(name == "word_sizes", "the command is known");
    Json sizes = Json::array();
    for_each_word(steps_, text, [&](std::string_view word) { sizes.push_back(word.size()); });
    return sizes;
  }

 private:
  std::unique_ptr<Tokenizer> tokenizer_;
  std::vector<SplitStep> steps_;
  std::unique_ptr<ChatFormat> format_;
  Markup markup_;
};

void serve() {
  Probe probe;
  for (std::string line; std::getline(std::cin, line);) {
    Json answer;
    try {
      answer["result"] = probe.run(Json::parse(line));
    } catch (const BadRequest& error) {
      answer = {{"bad_request", error.what()}};
    } catch (const Error& error) {
      answer = {{"error", error.what()}};
    }
    std::cout << answer << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace tandem

int main() {
  try {
    std::ios::sync_with_stdio(false);
    tandem::serve();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
