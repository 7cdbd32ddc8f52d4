// The kinds of tools and items that coding agents send.

#include <thread>

#include "agent_server.h"

namespace tandem::test {
namespace {

using AgentTools = AgentServer;

constexpr std::string_view kRail = R"({"type": "namespace", "name": "mcp__rail", "description": "Timetables", "tools": [
  {"type": "function", "name": "trains", "description": "Those that leave today.",
   "parameters": {"type": "object", "properties": {"to": {"type": "string"}}}}]})";
constexpr std::string_view kPatch = R"({"type": "custom", "name": "patch", "description": "Edits.",
  "format": {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}})";

std::string with_tools(std::string_view tools, std::string_view input = R"("hi")") {
  return fmt::format(R"({{"tools": [{}], "input": {}}})", tools, input);
}

TEST_F(AgentTools, ANamespacesCallComesBackInTwoPartsAndReturnsAsItWasWritten) {
  const std::string call = v4_call("mcp__rail__trains", "to", "Oslo");
  const std::string first = prompt_of(kResponsesRoute, with_tools(kRail), call);
  for (const char* part : {R"("mcp__rail__trains")", "Timetables", "Those that leave today."})
    EXPECT_TRUE(has(first, part)) << part;
  const Json item = last_reply["output"].at(0);
  EXPECT_EQ(Json::array({item["type"], item["namespace"], item["name"]}),
            R"(["function_call", "mcp__rail", "trains"])"_json);

  const Json input{{{"role", "user"}, {"content", "hi"}},
                   item,
                   {{"type", "function_call_output"}, {"call_id", item["call_id"]}, {"output", "None."}}};
  EXPECT_TRUE(prompt_of(kResponsesRoute, with_tools(kRail, input.dump())).starts_with(first + call));

  exchange(kResponsesRoute, with_tools(kRail), v4_call("trains", "to", "Oslo"));
  EXPECT_EQ(last_reply["output"].at(0)["namespace"], "mcp__rail");
}

TEST_F(AgentTools, AdditionalToolsJoinTheRequests) {
  const std::string input = fmt::format(
      R"([{{"type": "additional_tools", "role": "developer", "tools": [{}]}}, {{"role": "user", "content": "hi"}}])",
      kRail);
  EXPECT_EQ(prompt_of(kResponsesRoute, with_tools(kPatch, input)),
            prompt_of(kResponsesRoute, with_tools(fmt::format("{}, {}", kPatch, kRail))));
}

TEST_F(AgentTools, ACustomToolTakesFreeText) {
  const std::string text = "+ \"a\"\n- {b}";
  const std::string call = v4_call("patch", "input", text);
  const std::string first = prompt_of(kResponsesRoute, with_tools(kPatch), call);
  EXPECT_TRUE(has(first, "start: hunk+"));
  const Json item = last_reply["output"].at(0);
  EXPECT_EQ(Json::array({item["type"], item["name"], item["input"]}), Json::array({"custom_tool_call", "patch", text}));
  const Json input{{{"role", "user"}, {"content", "hi"}},
                   item,
                   {{"type", "custom_tool_call_output"}, {"call_id", item["call_id"]}, {"output", "Done."}}};
  const std::string second = prompt_of(kResponsesRoute, with_tools(kPatch, input.dump()));
  EXPECT_TRUE(second.starts_with(first + call) && has(second, "Done.")) << second;

  Json chat = Json::parse(asking(kChatRoute, R"({"tools": [{"type": "custom", "custom": {"name": "patch"}}]})"));
  const std::string in_chat = prompt_of(kChatRoute, chat.dump(), call);
  const Json message = last_reply["choices"][0]["message"];
  EXPECT_EQ(message["tool_calls"].at(0)["custom"], (Json{{"name", "patch"}, {"input", text}}));
  chat["messages"].push_back(message);
  EXPECT_TRUE(prompt_of(kChatRoute, chat.dump()).starts_with(in_chat + call));
}

TEST_F(AgentTools, AReferenceStandsForTheStoredItem) {
  exchange(kResponsesRoute, R"({"input": "hi"})", "The 9:15.");
  const Json item = last_reply["output"].at(0);
  const auto around = [](const Json& middle) { return Json{{"input", {"hi", middle, "And then?"}}}.dump(); };
  const std::string whole = prompt_of(kResponsesRoute, around(item));
  EXPECT_TRUE(has(whole, "The 9:15."));
  EXPECT_EQ(prompt_of(kResponsesRoute, around({{"type", "item_reference"}, {"id", item["id"]}})), whole);
  EXPECT_EQ(prompt_of(kResponsesRoute, around({{"id", item["id"]}})), whole);
  EXPECT_TRUE(has(refusal(kResponsesRoute, around({{"type", "item_reference"}, {"id", "msg_0"}})), "input[1].id"));
}

TEST_F(AgentTools, AToolThatASearchFindsLeavesThePrefixAlone) {
  Json body = Json::parse(asking(kMessagesRoute, R"({"tools": [
    {"name": "Spare", "defer_loading": true, "input_schema": {}}, {"name": "Search", "input_schema": {}}]})"));
  const std::string first = prompt_of(kMessagesRoute, body.dump());
  std::swap(body["tools"][0], body["tools"][1]);
  body["tools"].push_back(R"({"name": "fare", "description": "What it costs.", "defer_loading": true,
                              "input_schema": {"properties": {"zone": {"type": "integer"}}}})"_json);
  body["messages"].push_back(
      R"({"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "Search", "input": {}}]})"_json);
  body["messages"].push_back(R"({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a",
                                 "content": [{"type": "tool_reference", "tool_name": "fare"}]}]})"_json);
  const std::string second = prompt_of(kMessagesRoute, body.dump(), v4_call("fare", "zone", "3"));
  EXPECT_TRUE(second.starts_with(first) && has(second, "What it costs.")) << second;
  EXPECT_EQ(last_reply["content"].at(0)["input"], R"({"zone": 3})"_json);

  const std::string search = R"({"type": "tool_search", "execution": "client", "parameters": {"type": "object"}})";
  const std::string before = prompt_of(kResponsesRoute, with_tools(search), v4_call("tool_search", "query", "rail"));
  const Json call = last_reply["output"].at(0);
  EXPECT_EQ(Json::array({call["type"], call["arguments"]}), R"(["tool_search_call", {"query": "rail"}])"_json);
  const Json found{{"type", "tool_search_output"}, {"call_id", call["call_id"]}, {"tools", {Json::parse(kRail)}}};
  const std::string after = prompt_of(kResponsesRoute, with_tools(search, Json{"hi", call, found}.dump()));
  EXPECT_TRUE(after.starts_with(before) && has(after, "Those that leave today.")) << after;
}

TEST_F(AgentTools, AllowedToolsNarrowTheGrammarAndNotThePrompt) {
  Json body = Json::parse(with_tools(fmt::format("{}, {}", kPatch, kRail)));
  const Request free = exchange(kResponsesRoute, body.dump());
  body["tool_choice"] = R"({"type": "allowed_tools", "mode": "required",
                            "tools": [{"type": "function", "namespace": "mcp__rail", "name": "trains"}]})"_json;
  const Job job = submit(kResponsesRoute, body.dump());
  EXPECT_EQ(job.request.prompt, free.prompt);
  Constraint& grammar = *job.request.constraint;
  const auto allows = [&](int32_t token) {
    while (!grammar.ready()) std::this_thread::yield();
    return grammar.problem().empty() && (grammar.allowed()[token / 32] >> (token % 32) & 1) != 0;
  };
  for (const int32_t token : tokens_of("<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"")) {
    ASSERT_TRUE(allows(token));
    grammar.advance(token);
  }
  EXPECT_TRUE(allows('m'));
  EXPECT_FALSE(allows('p'));
  job.end();
  reply();
  body["tool_choice"]["tools"][0]["name"] = "buses";
  EXPECT_TRUE(has(refusal(kResponsesRoute, body.dump()), "buses"));
}

TEST_F(AgentTools, HostedToolsAreLoggedAndOthersRefusedByName) {
  const CapturedLog log;
  exchange(kResponsesRoute, with_tools(R"({"type": "web_search_preview"})"));
  exchange(kMessagesRoute, asking(kMessagesRoute, R"({"tools": [{"type": "web_fetch_20250910", "name": "f"}]})"));
  const std::string text = log.text();
  EXPECT_TRUE(has(text, "web_search_preview") && has(text, "web_fetch_20250910")) << text;
  EXPECT_TRUE(has(refusal(kResponsesRoute, with_tools(R"({"type": "local_shell"})")), "local_shell"));
  EXPECT_TRUE(has(refusal(kMessagesRoute, asking(kMessagesRoute, R"({"tools": [{"type": "bash_20250124"}]})")),
                  "bash_20250124"));
  EXPECT_TRUE(has(refusal(kResponsesRoute, with_tools(fmt::format(R"({}, {{"name": "mcp__rail__trains"}})", kRail))),
                  "another tool"));
}

TEST_F(AgentTools, EveryBlockAndItemOfAHistoryReachesThePrompt) {
  const std::string messages = prompt_of(kMessagesRoute, R"({"max_tokens": 9,
    "system": "x-anthropic-billing-header: cc=SECRET\nONE", "messages": [
    {"role": "user", "content": [{"type": "document", "title": "TWO", "source": {"type": "text", "data": "THREE"}}]},
    {"role": "assistant", "content": [
      {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "FOUR"}},
      {"type": "web_search_tool_result", "content": [{"title": "FIVE", "encrypted_content": "SECRET"}]},
      {"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "is_error": true, "content": [
      {"type": "text", "text": "x-anthropic-billing-header SIX \ud83d"},
      {"type": "image", "source": {"type": "base64", "data": "SECRET"}},
      {"type": "search_result", "source": "SEVEN", "content": [{"type": "text", "text": "\ud83d\ude00 EIGHT"}]}]}]},
    {"role": "system", "content": "NINE"}]})");
  const std::string responses = prompt_of(kResponsesRoute, R"({"instructions": "ONE", "input": [
    {"role": "user", "content": "TWO"},
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "THREE"}]},
    {"type": "web_search_call", "action": {"query": "FOUR"}},
    {"type": "local_shell_call", "call_id": "a", "action": {"command": "FIVE"}},
    {"type": "function_call", "call_id": "b", "name": "f", "status": "incomplete", "arguments": "{\"a\": \""},
    {"type": "local_shell_call_output", "call_id": "a", "output": "reported an error SIX \udc00"},
    {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "SEVEN"},
      {"type": "input_image", "image_url": "SECRET"}, {"type": "input_text", "text": "\ud83d\ude00 EIGHT"}]},
    {"role": "developer", "content": "NINE"}]})");
  for (const std::string& prompt : {messages, responses}) {
    size_t at = 0;
    for (const char* part : {"ONE", "TWO", "THREE", "FOUR", "FIVE", "reported an error", "SIX \uFFFD", "SEVEN",
                             "\U0001F600 EIGHT", "NINE", "<｜Assistant｜>"}) {
      at = prompt.find(part, at);
      ASSERT_NE(at, std::string::npos) << part << " in " << prompt;
    }
    EXPECT_FALSE(has(prompt, "SECRET"));
  }
}

}  // namespace
}  // namespace tandem::test
