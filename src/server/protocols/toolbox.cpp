#include "server/protocols/toolbox.h"

#include <fmt/format.h>

#include <utility>

#include "base/log.h"

namespace tandem::server {
namespace {

constexpr size_t kMaxToolNameBytes = 512;
constexpr const char* kCustomArgument = "input";

std::string qualified_name(std::string_view space, std::string_view name) {
  // OpenAI's models have their plain functions in this namespace.
  if (space.empty() || space == "functions") return std::string(name);
  return fmt::format("{}{}{}", space, space.ends_with('_') || name.starts_with('_') ? "" : "__", name);
}

// The format is shown to the model, but not enforced.
Json custom_parameters(const Field& format) {
  std::string description = "The tool's input, as plain text with no JSON around it.";
  if (format["type"].text("text") != "text") {
    const Field grammar = format["grammar"] ? format["grammar"] : format;  // chats nest it
    if (!grammar["definition"]) grammar["definition"].refuse("is required");
    description += fmt::format(" It must match this {} grammar:\n{}", grammar["syntax"].text("lark"),
                               grammar["definition"].text());
  }
  return {{"type", "object"},
          {"properties", {{kCustomArgument, {{"type", "string"}, {"description", std::move(description)}}}}},
          {"required", Json::array({kCustomArgument})}};
}

}  // namespace

void Toolbox::add(const Tool& tool, const Field& definition, std::string_view preface, bool is_deferred) {
  if (tool.name.empty()) definition["name"].refuse("is required");
  if (tool.space.size() + tool.name.size() > kMaxToolNameBytes)
    definition["name"].refuse(fmt::format("passes {} bytes, with its namespace", kMaxToolNameBytes));
  const std::string name = qualified_name(tool.space, tool.name);
  const auto [entry, is_new] = shown_.try_emplace(name, Entry{tool, declarations_.size()});
  if (entry->second.tool.name != tool.name || entry->second.tool.space != tool.space)
    definition["name"].refuse(fmt::format("would be shown as '{}', and so is another tool. Rename one", name));
  entry->second.tool = tool;
  if (is_new) entry->second.is_deferred = is_deferred || definition["defer_loading"].flag(false);
  if (is_new && !tool.space.empty()) {
    for (const std::string& alias : {tool.name, fmt::format("{}.{}", tool.space, tool.name)}) {
      if (const auto [known, is_first] = aliases_.try_emplace(alias, name); !is_first) known->second.reset();
    }
  }

  const Field schema = definition["input_schema"] ? definition["input_schema"] : definition["parameters"];
  Json function{{"name", name},
                {"description", fmt::format("{}{}", preface, definition["description"].text())},
                {"parameters", tool.kind == Kind::kCustom ? custom_parameters(definition["format"]) : schema.json()}};
  if (definition["strict"].flag(false)) function["strict"] = true;
  if (!definition["input_examples"].is_unset()) function["input_examples"] = definition["input_examples"].json();
  declarations_[entry->second.place] = {{"type", "function"}, {"function", std::move(function)}};
}

void Toolbox::add_verbatim(Json declaration) { declarations_.push_back(std::move(declaration)); }

void Toolbox::leave_out(std::string_view type) { left_out_.emplace(type.substr(0, 60)); }

std::string Toolbox::announce(const std::string& shown_name) {
  std::string text = fmt::format("The tool {} is now available.", shown_name);
  const auto entry = shown_.find(shown_name);
  if (entry != shown_.end() && entry->second.is_deferred && !std::exchange(entry->second.is_announced, true))
    text.append("\n").append(dump_json(declarations_[entry->second.place]["function"]));
  return text;
}

size_t Toolbox::declare_in(Json& chat) {
  if (!left_out_.empty()) {
    log::info("Left out of the prompt, as Tandem cannot run hosted tools: {:.300}",
              fmt::format("{}", fmt::join(left_out_, ", ")));
  }
  if (declarations_.empty()) return 0;
  // Deferred tools follow the others in the order of their names, as clients move them about between turns.
  Json deferred = Json::array();
  Json announced = Json::array();
  for (const auto& [name, entry] : shown_) {
    if (entry.is_deferred) (entry.is_announced ? announced : deferred).push_back(std::move(declarations_[entry.place]));
  }
  Json& tools = chat["tools"] = Json::array();
  for (Json* list : {&declarations_, &deferred, &announced}) {
    for (Json& tool : *list) {
      if (!tool.is_null()) tools.push_back(std::move(tool));
    }
  }
  // Formats explain how to write a call only beside a list of tools.
  return tools.size() > announced.size() ? announced.size() : 0;
}

std::string Toolbox::shown_name(std::string_view space, std::string_view name) const {
  if (!space.empty()) return qualified_name(space.substr(0, kMaxToolNameBytes), name);
  const Tool tool = find(std::string(name));
  return qualified_name(tool.space, tool.name);
}

std::vector<std::string> Toolbox::shown_names_in(const std::set<std::string_view>& spaces) const {
  std::vector<std::string> names;
  for (const auto& [name, entry] : shown_) {
    if (spaces.contains(entry.tool.space)) names.push_back(name);
  }
  return names;
}

Toolbox::Tool Toolbox::find(const std::string& called) const {
  if (const auto exact = shown_.find(called); exact != shown_.end()) return exact->second.tool;
  if (const auto alias = aliases_.find(called); alias != aliases_.end() && alias->second)
    return shown_.at(*alias->second).tool;
  return {.name = called};
}

std::string custom_arguments(std::string_view input) { return dump_json({{kCustomArgument, input}}); }

// Models also make up a name for the one argument.
std::string custom_input(std::string_view arguments) {
  const Json given = parse_json(arguments);
  if (given.empty()) return "";
  const bool is_one_text = given.is_object() && given.size() == 1 && given.front().is_string();
  return is_one_text ? given.front().get<std::string>() : std::string(arguments);
}

}  // namespace tandem::server
