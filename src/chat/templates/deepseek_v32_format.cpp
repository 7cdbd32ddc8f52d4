#include "chat/templates/deepseek_v32_format.h"

#include <utility>
#include <vector>

#include "chat/templates/deepseek_markup.h"
#include "chat/templates/deepseek_texts.h"
#include "chat/templates/history.h"
#include "chat/templates/instructions.h"

namespace tandem {
namespace deepseek {
namespace {

constexpr Dialect kV32Dialect{kV32BeforeTools, kV32AfterTools, "function_calls"};

// Results must follow their calls. Within a tool loop or after a question, an instruction gets no turn of its own: a
// developer's would drop the loop's reasoning, and the question's cue would come before it.
Json fit_to_v32(Json messages) {
  for (Json& message : messages) {
    if (has_role(message, "latest_reminder")) message["role"] = "system";
  }
  attach_instructions(messages, [](Json& message, const Json& previous) {
    const bool in_loop = has_role(previous, "tool") || previous.contains("tool_calls");
    if (!in_loop && !(has_role(message, "system") && has_role(previous, "user"))) return false;
    content_of(message) += declarations(kV32Dialect, message);
    return true;
  });
  bool after_calls = false;
  for (Json& message : messages) {
    if (has_role(message, "tool") && !after_calls) report_result_as_user(message);
    if (!has_role(message, "tool")) after_calls = message.contains("tool_calls");
  }
  return messages;
}

class PromptWriter {
 public:
  explicit PromptWriter(Conversation conversation)
      : messages_(fit_to_v32(annotated_messages(conversation))),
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
    at_top_ = at_top_ && who == "system";
    if (who == "system") {
      // The encoder writes it bare, and cues no answer. One that is to be answered is a user's turn, but no question.
      const bool is_last = next_ == messages_.size();
      const bool as_user = !at_top_ && (is_last || role(next_) != "user" || role(index - 1) != "assistant");
      prompt_.append(as_user ? kUser : "").append(content).append(declarations(kV32Dialect, message));
      if (is_last || (as_user && role(next_) == "assistant")) write_cue(kAssistant);
    } else if (who == "user") {
      prompt_.append(kUser).append(content);
      write_cue(kAssistant);
    } else if (who == "developer") {
      prompt_.append(kUser).append(declarations(kV32Dialect, message)).append(kV32BeforeDeveloperText).append(content);
      if (next_ == messages_.size() || role(next_) != "system") write_cue(kAssistant);
    } else {
      if (reasons_at(index)) prompt_.append(text_member(message, "reasoning_content")).append(kEndThink);
      prompt_ += content + invocations(kV32Dialect, member(message, "tool_calls"));
      if (!flag_member(message, "wo_eos", false)) prompt_ += kEos;
    }
  }

  void write_results() {
    const Json& calls = member(messages_[next_ - 1], "tool_calls");
    std::vector<const Json*> results;
    while (next_ < messages_.size() && role(next_) == "tool") results.push_back(&messages_[next_++]);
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
  bool at_top_ = true;  // only system messages have been written
  std::string prompt_{kBos};
};

}  // namespace
}  // namespace deepseek

std::string DeepseekV32Format::write(Conversation conversation) const {
  return deepseek::PromptWriter(std::move(conversation)).write();
}

}  // namespace tandem
