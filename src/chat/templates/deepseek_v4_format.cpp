#include "chat/templates/deepseek_v4_format.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "chat/templates/deepseek_markup.h"
#include "chat/templates/deepseek_texts.h"

namespace tandem {
namespace deepseek {
namespace {

using Release = DeepseekV4Format::Release;

constexpr Dialect kDialect{kV4BeforeTools, kV4AfterTools, "tool_calls"};

// A message, or a run of user messages and tool results with the system messages among them.
struct Turn {
  std::string role;
  std::string text;
  std::string reasoning;
  std::string task;      // a quick job, such as "title", that is answered without reasoning
  bool open = false;     // no EOS follows
  bool as_user = false;  // a system message that is to be answered: a user's turn, but no new question

  [[nodiscard]] bool asks() const { return role == "user" || role == "developer"; }
  [[nodiscard]] bool is_answered() const { return asks() || as_user; }
};

std::string read_task(const Json& message) {
  constexpr std::array kTasks = {"", "action", "query", "authority", "domain", "title", "read_url"};
  std::string task = text_member(message, "task");
  if (std::ranges::find(kTasks, task) == kTasks.end()) {
    fail<BadRequest>("the task '{:.40}' is unknown; use action, query, authority, domain, title or read_url", task);
  }
  return task;
}

// Groups messages into turns.
class TurnReader {
 public:
  explicit TurnReader(const Json& messages) : messages_(messages) {}

  std::vector<Turn> read() {
    std::vector<Turn> turns;
    while (next_ < messages_.size()) turns.push_back(next_is("user") || next_is("tool") ? user_turn() : lone_turn());
    // The encoder writes a system message bare, and cues no answer after it.
    bool at_top = true;
    for (size_t i = 0; i < turns.size(); ++i) {
      at_top = at_top && turns[i].role == "system";
      const bool after_question = i > 0 && (turns[i - 1].is_answered() || !turns[i - 1].task.empty());
      const bool before_question = i + 1 < turns.size() && turns[i + 1].asks();
      turns[i].as_user = turns[i].role == "system" && !at_top && (after_question || !before_question);
    }
    return turns;
  }

 private:
  [[nodiscard]] bool next_is(const char* role) const {
    return next_ < messages_.size() && member(messages_[next_], "role") == role;
  }

  Turn lone_turn() {
    const Json& message = messages_[next_++];
    Turn turn{.role = text_member(message, "role"),
              .text = text_member(message, "content"),
              .reasoning = text_member(message, "reasoning_content"),
              .task = read_task(message),
              .open = flag_member(message, "wo_eos", false)};
    if (turn.role == "system" || turn.role == "developer") turn.text += declarations(kDialect, message);
    if (turn.role == "assistant" && message.contains("tool_calls")) {
      latest_calls_ = &member(message, "tool_calls");
      turn.text += invocations(kDialect, *latest_calls_);
    }
    return turn;
  }

  Turn user_turn() {
    Turn turn{.role = "user", .task = next_is("user") ? read_task(messages_[next_]) : ""};
    const size_t first = next_;
    std::vector<const Json*> results;
    while (next_is("tool") || ((next_is("user") || next_is("system")) && (next_ == first || turn.task.empty()))) {
      if (next_is("tool")) results.push_back(&messages_[next_]);
      ++next_;
    }
    // Results trade places to follow the order of the calls. User text stays where it is.
    if (latest_calls_ != nullptr && results.size() > 1) sort_results(*latest_calls_, results);
    auto result = results.begin();
    for (size_t i = first; i < next_; ++i) {
      if (i != first) turn.text += kParagraphBreak;
      if (has_role(messages_[i], "tool")) {
        turn.text.append("<tool_result>").append(text_member(**result++, "content")).append("</tool_result>");
      } else {
        turn.text += text_member(messages_[i], "content");
        if (has_role(messages_[i], "system")) turn.text += declarations(kDialect, messages_[i]);
      }
    }
    return turn;
  }

  const Json& messages_;
  size_t next_ = 0;
  const Json* latest_calls_ = nullptr;
};

// Writes turns out, with the markers between them.
class TurnWriter {
 public:
  TurnWriter(std::vector<Turn> turns, bool thinking, bool keep_old_reasoning)
      : turns_(std::move(turns)), thinking_(thinking) {
    if (!thinking || keep_old_reasoning) return;
    const auto last_question = std::find_if(turns_.rbegin(), turns_.rend(), [](const Turn& t) { return t.asks(); });
    if (last_question != turns_.rend()) reasoning_from_ = turns_.rend() - last_question - 1;
  }

  void write(bool add_generation_prompt, std::string& prompt) const {
    for (size_t i = 0; i < turns_.size(); ++i) {
      write_turn(i, prompt);
      const bool answer_follows = i + 1 == turns_.size()
                                      ? add_generation_prompt
                                      : turns_[i + 1].role == "assistant" || turns_[i + 1].role == "latest_reminder";
      if (answer_follows) write_cue(i, prompt);
    }
  }

 private:
  [[nodiscard]] bool reasons_at(size_t i) const { return thinking_ && i >= reasoning_from_; }

  void write_turn(size_t i, std::string& prompt) const {
    const Turn& turn = turns_[i];
    if (turn.is_answered()) prompt += kUser;
    if (turn.role == "latest_reminder") prompt += kLatestReminder;
    const bool answers_task = i > 0 && !turns_[i - 1].task.empty();
    if (turn.role == "assistant" && reasons_at(i) && !answers_task) prompt.append(turn.reasoning).append(kEndThink);
    prompt += turn.text;
    if (turn.role == "assistant" && !turn.open) prompt += kEos;
  }

  void write_cue(size_t i, std::string& prompt) const {
    const Turn& turn = turns_[i];
    if (turn.task == "action") prompt.append(kAssistant).append(thinking_ ? kThink : kEndThink);
    if (!turn.task.empty()) {
      prompt += fmt::format("<｜{}｜>", turn.task);
    } else if (turn.is_answered() || (turn.role == "system" && i + 1 == turns_.size())) {
      prompt.append(kAssistant).append(reasons_at(i) ? kThink : kEndThink);
    }
  }

  std::vector<Turn> turns_;
  bool thinking_;
  size_t reasoning_from_ = 0;
};

// OpenAI's levels that the model lacks count as the next one down.
std::string_view effort_prefix(Release release, const std::string& effort) {
  if (effort == "max" || effort == "ultra")
    return release == Release::k0731 ? kBeyondMaximumEffort : kAbsoluteMaximumEffort;
  if (effort == "high" || effort == "xhigh") return release == Release::k0731 ? kAbsoluteMaximumEffort : "";
  if (effort.empty() || effort == "none" || effort == "minimal" || effort == "low" || effort == "medium") return "";
  fail<BadRequest>("the reasoning_effort '{:.40}' is unknown; use low, high or max", effort);
}

std::string render(Release release, Conversation conversation) {
  const Json& options = conversation.options;
  Json messages = annotated_messages(conversation);
  const bool thinking = wants_thinking(options);
  const bool has_tools = std::ranges::any_of(messages, [](const Json& m) { return !member(m, "tools").empty(); });
  const bool keep_old_reasoning = !flag_member(options, "drop_thinking", true) || has_tools;
  const std::string_view effort = effort_prefix(release, text_member(options, "reasoning_effort"));

  std::string prompt(kBos);
  if (thinking) prompt += effort;
  const TurnWriter writer(TurnReader(messages).read(), thinking, keep_old_reasoning);
  messages = nullptr;
  writer.write(conversation.add_generation_prompt, prompt);
  return prompt;
}

}  // namespace
}  // namespace deepseek

std::string DeepseekV4Format::write(Conversation conversation) const {
  return deepseek::render(release_, std::move(conversation));
}

}  // namespace tandem
