#include "text/deepseek_v4_format.h"

#include <algorithm>
#include <array>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "text/conversation.h"
#include "text/deepseek_v4_texts.h"
#include "text/python_text.h"

namespace tandem {
namespace deepseek_v4 {
namespace {

using Json = Conversation::Json;
using Release = DeepseekV4Format::Release;

constexpr std::string_view kParagraphBreak = "\n\n";

// A message, or a run of user messages and tool results.
struct Turn {
  std::string role;
  std::string text;
  std::string reasoning;
  std::string task;   // a quick job, such as "title", that is answered without reasoning
  bool open = false;  // no EOS follows

  [[nodiscard]] bool asks() const { return role == "user" || role == "developer"; }
};

// Python's json.dumps(value, ensure_ascii=False).
std::string to_json(const Json& value) {
  if (value.is_number_float()) return python_float(value.get<double>());
  if (!value.is_structured()) return value.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
  std::string members;
  for (const auto& [key, inner] : value.items()) {
    if (!members.empty()) members += ", ";
    if (value.is_object()) members += to_json(Json(key)) + ": ";
    members += to_json(inner);
  }
  return value.is_object() ? "{" + members + "}" : "[" + members + "]";
}

// The tools and response schema that a system or developer message carries.
std::string declarations(const Json& message) {
  std::string text;
  const Json& tools = member(message, "tools");
  check_tools(tools);
  if (!tools.empty()) {
    text += kBeforeTools;
    for (const Json& tool : tools) text += to_json(member(tool, "function")) + "\n";
    text += kAfterTools;
  }
  if (const Json& schema = member(message, "response_format"); !schema.empty()) {
    text.append(kBeforeResponseSchema).append(to_json(schema));
  }
  return text;
}

std::string invocation(const Json& call) {
  const Json& function = member(call, "function");
  const Json arguments = parse_arguments(call).value_or(Json::object({{"arguments", member(function, "arguments")}}));
  std::string text = fmt::format("<｜DSML｜invoke name=\"{}\">\n", text_member(function, "name"));
  for (const auto& [name, value] : arguments.items()) {
    text += fmt::format("<｜DSML｜parameter name=\"{}\" string=\"{}\">{}</｜DSML｜parameter>\n", name,
                        value.is_string(), value.is_string() ? value.get<std::string>() : to_json(value));
  }
  if (arguments.empty()) text += "\n";
  return text + "</｜DSML｜invoke>\n";
}

std::string invocations(const Json& calls) {
  if (calls.empty()) return {};
  std::string text = "\n\n<｜DSML｜tool_calls>\n";
  for (const Json& call : calls) text += invocation(call);
  return text + "</｜DSML｜tool_calls>";
}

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
    if (turn.role == "system" || turn.role == "developer") turn.text += declarations(message);
    if (turn.role == "assistant" && message.contains("tool_calls")) {
      const Json& calls = member(message, "tool_calls");
      turn.text += invocations(calls);
      call_order_.clear();
      for (size_t i = 0; i < calls.size(); ++i) {
        if (const std::string id = text_member(calls[i], "id"); !id.empty()) call_order_[id] = i;
      }
    }
    return turn;
  }

  Turn user_turn() {
    Turn turn{.role = "user", .task = next_is("user") ? read_task(messages_[next_]) : ""};
    const size_t first = next_;
    std::vector<const Json*> results;
    while (next_is("tool") || (next_is("user") && (next_ == first || turn.task.empty()))) {
      if (next_is("tool")) results.push_back(&messages_[next_]);
      ++next_;
    }
    // Results trade places to follow the order of the calls. User text stays where it is.
    std::ranges::stable_sort(results, {}, [&](const Json* result) {
      const auto call = call_order_.find(text_member(*result, "tool_call_id"));
      return call == call_order_.end() ? 0 : call->second;
    });
    auto result = results.begin();
    for (size_t i = first; i < next_; ++i) {
      if (i != first) turn.text += kParagraphBreak;
      turn.text += member(messages_[i], "role") == "tool"
                       ? fmt::format("<tool_result>{}</tool_result>", text_member(**result++, "content"))
                       : text_member(messages_[i], "content");
    }
    return turn;
  }

  const Json& messages_;
  size_t next_ = 0;
  std::map<std::string, size_t> call_order_;  // by id, for the latest message that made calls
};

// Writes turns out, with the markers between them.
class TurnWriter {
 public:
  TurnWriter(std::vector<Turn> turns, bool thinking, bool keep_old_reasoning)
      : turns_(std::move(turns)), thinking_(thinking) {
    if (!thinking || keep_old_reasoning) return;
    const auto last_question = std::find_if(turns_.rbegin(), turns_.rend(), [](const Turn& t) { return t.asks(); });
    if (last_question == turns_.rend()) return;
    // Earlier developer messages go the way of earlier reasoning.
    const auto old_end = std::prev(last_question.base());
    const auto kept_end = std::remove_if(turns_.begin(), old_end, [](const Turn& t) { return t.role == "developer"; });
    reasoning_from_ = kept_end - turns_.begin();
    turns_.erase(kept_end, old_end);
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
    if (turn.asks()) prompt += kUser;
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
    } else if (turn.asks()) {
      prompt.append(kAssistant).append(reasons_at(i) ? kThink : kEndThink);
    }
  }

  std::vector<Turn> turns_;
  bool thinking_;
  size_t reasoning_from_ = 0;
};

// OpenAI's levels that the model lacks count as the next one down.
std::string_view effort_prefix(Release release, const std::string& effort) {
  if (effort == "max") return release == Release::k0731 ? kBeyondMaximumEffort : kAbsoluteMaximumEffort;
  if (effort == "high" || effort == "xhigh") return release == Release::k0731 ? kAbsoluteMaximumEffort : "";
  if (effort.empty() || effort == "none" || effort == "minimal" || effort == "low" || effort == "medium") return "";
  fail<BadRequest>("the reasoning_effort '{:.40}' is unknown; use low, high or max", effort);
}

// The encoder finds on messages what OpenAI's requests give beside them.
Json annotated_messages(Conversation& conversation) {
  Json messages = std::move(conversation.messages);
  if (conversation.continue_final_message) messages.back()["wo_eos"] = true;
  if (conversation.tools.is_null() && conversation.response_schema.is_null()) return messages;
  if (messages.front()["role"] != "system") messages.insert(messages.begin(), Json::object({{"role", "system"}}));
  if (!conversation.tools.is_null()) messages.front()["tools"] = conversation.tools;
  if (!conversation.response_schema.is_null()) messages.front()["response_format"] = conversation.response_schema;
  return messages;
}

std::string render(Release release, Conversation conversation) {
  const Json& options = conversation.options;
  const Json messages = annotated_messages(conversation);
  const bool thinking = flag_member(options, "thinking", flag_member(options, "enable_thinking", false));
  const bool has_tools = std::ranges::any_of(messages, [](const Json& m) { return !member(m, "tools").empty(); });
  const bool keep_old_reasoning = !flag_member(options, "drop_thinking", true) || has_tools;
  const std::string_view effort = effort_prefix(release, text_member(options, "reasoning_effort"));

  std::string prompt(kBos);
  if (thinking) prompt += effort;
  TurnWriter(TurnReader(messages).read(), thinking, keep_old_reasoning)
      .write(conversation.add_generation_prompt, prompt);
  return prompt;
}

}  // namespace
}  // namespace deepseek_v4

std::string DeepseekV4Format::render(const nlohmann::ordered_json& request) const {
  return deepseek_v4::render(release_, Conversation(request, deepseek_v4::kParagraphBreak));
}

}  // namespace tandem
