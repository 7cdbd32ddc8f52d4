#include "chat/templates/template_probe.h"

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "chat/templates/conversation.h"
#include "chat/templates/python_json.h"

namespace tandem {
namespace {

using Json = Conversation::Json;
using Messages = std::vector<Json>;

// What the made-up messages say. Digits survive every filter.
constexpr const char* kOpeningWord = "730100";
constexpr const char* kQuestionWord = "730201";
constexpr const char* kAnswerWord = "730302";
constexpr const char* kFollowUpWord = "730403";
constexpr const char* kRemarkWord = "730504";
constexpr const char* kLaterRemarkWord = "730605";
constexpr const char* kArgumentWord = "730706";
constexpr const char* kLaterArgumentWord = "730807";
constexpr const char* kResultWord = "730908";
constexpr const char* kLaterResultWord = "731009";
constexpr const char* kInstructionWord = "731110";

bool shows(const std::string& prompt, std::initializer_list<const char*> words) {
  return std::ranges::all_of(words, [&](const char* word) { return prompt.find(word) != std::string::npos; });
}

// Some templates insist on ids of nine characters.
std::string probe_call_id(int number) { return "call0000" + std::to_string(number); }

Json probe_result(int number, const char* text) {
  return {{"role", "tool"}, {"content", text}, {"tool_call_id", probe_call_id(number)}};
}

Json with_reasoning(Json message) {
  message["reasoning_content"] = "Hm.";
  return message;
}

class TemplateProber {
 public:
  TemplateProber(const std::function<std::string(Json)>& render, bool with_tools) : render_(render) {
    if (!with_tools) return;
    tools_ = Json::parse(R"([{"type": "function", "function": {"name": "probe", "description": "Probes", "parameters":
      {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}}}])");
  }

  TemplateTraits run() {
    probe_questions();
    probe_calls();
    probe_results();
    probe_instructions();
    probe_user_turn_opening();
    for (const std::string_view effort : kReasoningEfforts) {
      if (prompt({question_}, {{"reasoning_effort", effort}}).empty()) traits_.refused_efforts.emplace(effort);
    }
    return std::move(traits_);
  }

 private:
  std::optional<std::string> try_prompt(const Messages& messages, const Json& more = Json::object()) {
    Json variables = {
        {"tools", tools_}, {"add_generation_prompt", true}, {"thinking", true}, {"enable_thinking", true}};
    variables["messages"] = messages;
    variables.update(more);
    try {
      return render_(std::move(variables));
    } catch (const BadRequest&) {
      return std::nullopt;
    }
  }

  // Empty if the template refuses.
  std::string prompt(const Messages& messages, const Json& more = Json::object()) {
    return try_prompt(messages, more).value_or("");
  }

  [[nodiscard]] Json calling(const char* text, std::initializer_list<const char*> values, int number = 0) const {
    Json message = make_message("assistant", text);
    for (const char* value : values) {
      Json arguments = {{"key", value}};
      if (traits_.wants_argument_strings) arguments = python_json(arguments);
      message["tool_calls"].push_back({{"id", probe_call_id(number++)},
                                       {"type", "function"},
                                       {"function", {{"name", "probe"}, {"arguments", arguments}}}});
    }
    return message;
  }

  void probe_questions() {
    for (const Messages& messages :
         {Messages{follow_up_}, Messages{opening_, follow_up_}, Messages{question_, answer_, follow_up_}}) {
      const std::optional<std::string> text = try_prompt(messages);
      if (text && !shows(*text, {kFollowUpWord})) traits_.drops_last_question = true;
      traits_.format.fixed_text += text.value_or("");
    }
    const std::string cued = prompt({question_});
    const std::string bare = prompt({question_}, {{"add_generation_prompt", false}});
    if (!bare.empty() && cued.starts_with(bare)) cue_ = cued.substr(bare.size());
    traits_.format.reads_tools = cued.empty() || cued != prompt({question_}, {{"tools", nullptr}});
  }

  void probe_calls() {
    FormatTraits& format = traits_.format;
    const Json result = probe_result(0, kResultWord);
    const auto shows_call = [&](const Json& call) {
      return shows(prompt({question_, call, result}), {kArgumentWord}) ||
             shows(prompt({question_, call}), {kArgumentWord});
    };
    format.shows_calls = shows_call(calling("", {kArgumentWord}));
    if (!format.shows_calls) {
      traits_.wants_argument_strings = true;
      format.shows_calls = traits_.wants_argument_strings = shows_call(calling("", {kArgumentWord}));
    }
    Json broken = calling("", {kArgumentWord});
    broken["tool_calls"][0]["function"]["arguments"] = std::string(R"({"key": ")") + kArgumentWord;
    traits_.shows_broken_arguments = shows_call(broken);

    const Json later_result = probe_result(1, kLaterResultWord);
    format.shows_parallel_calls =
        shows(prompt({question_, calling("", {kArgumentWord, kLaterArgumentWord}), result, later_result}),
              {kArgumentWord, kLaterArgumentWord});
    const std::string two_rounds = prompt({question_, calling(kRemarkWord, {kArgumentWord}), result,
                                           calling(kLaterRemarkWord, {kLaterArgumentWord}, 1), later_result});
    format.shows_text_beside_calls =
        shows(two_rounds, {kRemarkWord, kArgumentWord, kLaterRemarkWord, kLaterArgumentWord});
  }

  void probe_results() {
    FormatTraits& format = traits_.format;
    const Json result = probe_result(0, kResultWord);
    const std::string after_call = prompt({question_, calling("", {kArgumentWord}), result});
    const std::string after_text = prompt({question_, answer_, result});
    format.shows_results = shows(after_call, {kResultWord});
    format.shows_results_without_calls = shows(after_text, {kResultWord}) &&
                                         shows(prompt({question_, result}), {kResultWord}) &&
                                         shows(prompt({result, question_}), {kResultWord});
    format.fixed_text += after_call + after_text;
  }

  // Whether an instruction after any of the messages but the first stands there, leaves the prompt before it as it
  // was, and keeps the cue.
  bool keeps_in_place(const char* role, const Messages& messages) {
    const std::string without = prompt(messages);
    for (size_t at = 2; at <= messages.size(); ++at) {
      const std::string previous = text_member(messages[at - 1], "content");
      const size_t previous_at = without.find(previous);
      if (previous_at == std::string::npos) continue;
      Messages longer = messages;
      longer.insert(longer.begin() + static_cast<std::ptrdiff_t>(at), make_message(role, kInstructionWord));
      const std::string with = prompt(longer);
      const size_t place = with.find(kInstructionWord);
      const size_t next = at < messages.size() ? with.find(text_member(messages[at], "content")) : std::string::npos;
      if (place == std::string::npos || place > next) return false;
      if (!with.starts_with(without.substr(0, previous_at + previous.size()))) return false;
      if (without.ends_with(cue_) && !with.ends_with(cue_)) return false;
    }
    return !without.empty();
  }

  void probe_instructions() {
    const Messages chat = {opening_, question_, with_reasoning(answer_), follow_up_};
    const Messages tool_loop = {opening_,
                                question_,
                                with_reasoning(calling(kRemarkWord, {kArgumentWord, kLaterArgumentWord})),
                                probe_result(0, kResultWord),
                                probe_result(1, kLaterResultWord),
                                with_reasoning(answer_)};
    const bool has_loops = !prompt(tool_loop).empty();
    for (const char* role : {"system", "developer", "latest_reminder"}) {
      const Json instruction = make_message(role, kInstructionWord);
      if (shows(prompt({instruction, question_}), {kInstructionWord})) traits_.roles_at_top.insert(role);
      if (keeps_in_place(role, chat) && (!has_loops || keeps_in_place(role, tool_loop))) {
        traits_.roles_in_place.insert(role);
      }
    }
    const std::string apart = prompt({opening_, make_message("system", kInstructionWord), question_});
    const Json joined = make_message("system", std::string(kOpeningWord) + "\n\n" + kInstructionWord);
    traits_.separates_leading_system_messages =
        shows(apart, {kOpeningWord, kInstructionWord}) && apart != prompt({joined, question_});
  }

  // It is of use only if the template ends the turns of users and assistants alike.
  void probe_user_turn_opening() {
    const std::string apart = prompt({question_, answer_, follow_up_});
    const size_t begin = apart.find(kAnswerWord);
    const size_t end = apart.find(kFollowUpWord);
    if (end == std::string::npos || begin > end) return;
    const std::string both = apart.substr(begin, end - begin) + kFollowUpWord;
    if (!prompt({question_, make_message("assistant", both)}).ends_with(apart.substr(begin))) return;
    const size_t opening = begin + std::string_view(kAnswerWord).size();
    traits_.user_turn_opening = apart.substr(opening, end - opening);
  }

  const std::function<std::string(Json)>& render_;
  Json tools_;
  Json opening_ = make_message("system", kOpeningWord);
  Json question_ = make_message("user", kQuestionWord);
  Json answer_ = make_message("assistant", kAnswerWord);
  Json follow_up_ = make_message("user", kFollowUpWord);
  std::string cue_;  // what add_generation_prompt adds
  TemplateTraits traits_;
};

}  // namespace

TemplateTraits probe_template(const std::function<std::string(Json)>& render, bool with_tools) {
  return TemplateProber(render, with_tools).run();
}

}  // namespace tandem
