#include "chat/templates/chat_format.h"

#include <cstdint>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "chat/templates/conversation.h"
#include "chat/templates/deepseek_v32_format.h"
#include "chat/templates/deepseek_v4_format.h"
#include "chat/templates/jinja_format.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/model_files.h"
#include "tokenizer/sources.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;
using V4Release = DeepseekV4Format::Release;

constexpr uint64_t kMaxTemplateBytes = 1'000'000;
constexpr std::string_view kV4FormatName = "deepseek-v4";
constexpr std::string_view kV40731FormatName = "deepseek-v4-0731";
constexpr std::string_view kV32FormatName = "deepseek-v3.2";

bool mentions(std::string_view text, std::string_view word) { return text.find(word) != std::string_view::npos; }

std::string checked_source(std::string source) {
  constexpr std::string_view kByteOrderMark = "\uFEFF";
  if (source.starts_with(kByteOrderMark)) source.erase(0, kByteOrderMark.size());
  if (source.empty()) fail("it is empty");
  if (mentions(source, "{") && nlohmann::json::accept(source)) {
    fail("it is JSON, as SGLang's conversation templates are, and only Jinja is supported");
  }
  return source;
}

std::unique_ptr<ChatFormat> jinja_format(const fs::path& origin, const std::string& plain, const std::string& for_tools,
                                         const TokenizerConfig& config) {
  try {
    return std::make_unique<JinjaFormat>(checked_source(plain), checked_source(for_tools), config.named_tokens);
  } catch (const Error& error) {
    fail("the chat template in {} cannot be used: {}. Give another with --chat-template.", origin.string(),
         error.what());
  }
}

std::unique_ptr<ChatFormat> jinja_file_format(const fs::path& file, const fs::path& model) {
  const std::string source = read_small_file(file, kMaxTemplateBytes);
  return jinja_format(file, source, source, load_tokenizer_config(model));
}

std::unique_ptr<ChatFormat> chosen_format(const fs::path& choice, const fs::path& model) {
  if (choice == kV4FormatName) return std::make_unique<DeepseekV4Format>(V4Release::kOriginal);
  if (choice == kV40731FormatName) return std::make_unique<DeepseekV4Format>(V4Release::k0731);
  if (choice == kV32FormatName) return std::make_unique<DeepseekV32Format>();
  if (!fs::exists(choice)) {
    fail("--chat-template {} is no file and no built-in format. Give a Jinja file, {}, {} or {}.", choice.string(),
         kV4FormatName, kV40731FormatName, kV32FormatName);
  }
  return jinja_file_format(choice, model);
}

// `sign` is what shows the release of 0731, and empty if nothing does.
std::unique_ptr<ChatFormat> v4_format(std::string_view sign) {
  const bool later = !sign.empty();
  log::info(
      "Chats use the built-in format {}, as {} points to the 0731 release. For the other, give --chat-template {}",
      later ? kV40731FormatName : kV4FormatName, later ? sign : "nothing in the model's files",
      later ? kV4FormatName : kV40731FormatName);
  return std::make_unique<DeepseekV4Format>(later ? V4Release::k0731 : V4Release::kOriginal);
}

// The releases differ in their draft model, which converters leave out, and in the text for reasoning_effort.
std::string sign_of_0731(const fs::path& file, const Config& metadata) {
  for (const char* key : {"general.name", "general.basename", "general.version", "general.finetune",
                          "general.source.url", "general.source.repo_url", "general.base_model.0.name",
                          "general.base_model.0.version", "general.base_model.0.repo_url"}) {
    if (mentions(metadata.text(key, ""), "0731")) return key;
  }
  for (const std::string& key : metadata.keys()) {
    if (mentions(key, "dspark")) return key;
  }
  if (mentions(file.filename().string(), "0731")) return "the file's name";
  return mentions(metadata.text("tokenizer.chat_template", ""), "Beyond maximum") ? "the file's template" : "";
}

// V4 and V3.2 have no official template, and those that converters add differ from DeepSeek's encoders. V3.2-Exp has
// V3.2's architecture, and an official template without DSML. Null for any other model.
std::unique_ptr<ChatFormat> gguf_built_in_format(const fs::path& file) {
  const Config metadata = Gguf(file).metadata();
  const std::string architecture = metadata.text("general.architecture", "");
  if (architecture == "deepseek4") return v4_format(sign_of_0731(file, metadata));
  const std::string source = metadata.text("tokenizer.chat_template", "");
  const bool is_v32 = architecture == "deepseek32" && (source.empty() || mentions(source, "DSML"));
  return is_v32 ? std::make_unique<DeepseekV32Format>() : nullptr;
}

// From tokenizer_config.json or a GGUF. Null if it has none.
std::unique_ptr<ChatFormat> configured_format(const fs::path& model) {
  const fs::path origin = is_gguf(model) ? model : model / "tokenizer_config.json";
  const TokenizerConfig config = load_tokenizer_config(model);
  const auto& templates = config.chat_templates;
  if (templates.empty()) return nullptr;
  if (!templates.contains("default")) {
    fail("{} has no chat template named 'default'. Give one with --chat-template.", origin.string());
  }
  return jinja_format(origin, templates.at("default"),
                      templates.at(templates.contains("tool_use") ? "tool_use" : "default"), config);
}

}  // namespace

std::string ChatFormat::render(const nlohmann::ordered_json& request) const {
  return write(Conversation(request, part_separator()));
}

std::unique_ptr<ChatFormat> load_chat_format(const fs::path& model, const std::optional<fs::path>& choice) {
  if (choice) return chosen_format(*choice, model);
  if (is_gguf(model)) {
    if (auto format = gguf_built_in_format(model)) return format;
    return configured_format(model);
  }
  const Config config = fs::exists(model / "config.json") ? load_model_config(model) : Config::parse("{}", "");
  const std::string family = config.text("model_type", "");
  if (family == "deepseek_v4") return v4_format(config.has("dspark_block_size") ? "dspark_block_size" : "");
  if (const fs::path file = model / "chat_template.jinja"; fs::exists(file)) return jinja_file_format(file, model);
  if (auto format = configured_format(model)) return format;
  return family == "deepseek_v32" ? std::make_unique<DeepseekV32Format>() : nullptr;
}

}  // namespace tandem
