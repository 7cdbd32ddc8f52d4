#include "text/deepseek_v32_format.h"

#include "base/error.h"
#include "text/deepseek_markup.h"
#include "text/deepseek_texts.h"

namespace tandem {
namespace deepseek {
namespace {

constexpr Dialect kV32Dialect{kV32BeforeTools, kV32AfterTools, "function_calls"};

class PromptWriter {
 public:
  explicit PromptWriter(Conversation conversation)
      : messages_(annotated_messages(conversation)),
        thinking_(wants_thinking(conversation.options)),
        add_generation_prompt_(conversation.add_generation_prompt) {
    for (size_t i = 0; i < messages_.size(); ++i) {
      if (role(i) == "user" || role(i) == "developer") last_question_ = i;
    }
  }

  std::string write() {
    while (next_ < messages_.size()) {
      if (role(next_) == "tool") {
        write_results();
      } else {
        write_message();
      }
    }
    return std::move(prompt_);
  }

 private:
  [[nodiscard]] std::string role(size_t i) const { return text_member(messages_[i], "role"); }
  // Reasoning before the last question is dropped.
  [[nodiscard]] bool reasons_at(size_t i) const { return thinking_ && i >= last_question_; }

  // After the message before `next_`.
  void write_cue(std::string_view opening) {
    if (next_ == messages_.size() && !add_generation_prompt_) return;
    prompt_.append(opening).append(reasons_at(next_ - 1) ? kThink : kEndThink);
  }

  void write_message() {
    const size_t index = next_++;
    const Json& message = messages_[index];
    const std::string content = text_member(message, "content");
    const std::string who = role(index);
    if (who == "system") {
      prompt_ += content + declarations(kV32Dialect, message);
    } else if (who == "user") {
      prompt_.append(kUser).append(content);
      write_cue(kAssistant);
    } else if (who == "developer") {
      if (thinking_ && index < last_question_) return;  // it goes the way of earlier reasoning
      prompt_.append(kUser).append(declarations(kV32Dialect, message)).append(kV32BeforeDeveloperText).append(content);
      write_cue(kAssistant);
    } else if (who == "assistant") {
      if (reasons_at(index)) prompt_.append(text_member(message, "reasoning_content")).append(kEndThink);
      prompt_ += content + invocations(kV32Dialect, member(message, "tool_calls"));
      if (!flag_member(message, "wo_eos", false)) prompt_ += kEos;
    } else {
      fail<BadRequest>("DeepSeek-V3.2 has no role '{:.40}'", who);
    }
  }

  void write_results() {
    const Json& calls = member(messages_[next_ > 0 ? next_ - 1 : 0], "tool_calls");
    std::vector<const Json*> results;
    while (next_ < messages_.size() && role(next_) == "tool") results.push_back(&messages_[next_++]);
    if (results.size() > calls.size()) fail<BadRequest>("a tool message answers no call of the message before it");
    sort_results(calls, results);
    prompt_ += "\n\n<function_results>";
    for (const Json* result : results) prompt_ += "\n<result>" + text_member(*result, "content") + "</result>";
    prompt_ += "\n</function_results>";
    write_cue(kParagraphBreak);
  }

  Json messages_;
  bool thinking_;
  bool add_generation_prompt_;
  size_t last_question_ = 0;
  size_t next_ = 0;
  std::string prompt_{kBos};
};

}  // namespace
}  // namespace deepseek

std::string DeepseekV32Format::render(const nlohmann::ordered_json& request) const {
  return deepseek::PromptWriter(Conversation(request, deepseek::kParagraphBreak)).write();
}

}  // namespace tandem
