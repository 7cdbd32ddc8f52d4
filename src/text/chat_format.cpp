#include "text/chat_format.h"

#include <cstdint>

#include "base/error.h"
#include "checkpoint/config.h"
#include "checkpoint/file.h"
#include "text/deepseek_v4_format.h"
#include "text/jinja_format.h"
#include "text/tokenizer_files.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxTemplateBytes = 1'000'000;

JinjaTemplate compile(const std::string& source, const fs::path& origin) {
  try {
    if (source.empty()) fail("it is empty");
    return compile_jinja(source);
  } catch (const Error& error) {
    fail("the chat template in {} does not parse: {}. Give another with --chat-template.", origin.string(),
         error.what());
  }
}

std::unique_ptr<ChatFormat> built_in_format(const fs::path& config_file) {
  if (!fs::exists(config_file)) return nullptr;
  const Config config = Config::load(config_file);
  if (config.text("model_type", "") != "deepseek_v4") return nullptr;
  // Only its draft model's settings tell the later release from the first.
  using Release = DeepseekV4Format::Release;
  return std::make_unique<DeepseekV4Format>(config.has("dspark_block_size") ? Release::k0731 : Release::kOriginal);
}

}  // namespace

std::unique_ptr<ChatFormat> load_chat_format(const fs::path& folder, const std::optional<fs::path>& template_file) {
  if (!template_file) {
    if (auto format = built_in_format(folder / "config.json")) return format;
  }
  const fs::path config_file = folder / "tokenizer_config.json";
  const TokenizerConfig config = read_tokenizer_config(config_file);

  const fs::path file = template_file.value_or(folder / "chat_template.jinja");
  if (template_file || fs::exists(file)) {
    const JinjaTemplate only = compile(read_small_file(file, kMaxTemplateBytes), file);
    return std::make_unique<JinjaFormat>(only, only, config.named_tokens);
  }

  const auto& templates = config.chat_templates;
  if (templates.empty()) return nullptr;
  if (!templates.contains("default")) {
    fail("{} has no chat template named 'default'. Give one with --chat-template.", config_file.string());
  }
  const JinjaTemplate plain = compile(templates.at("default"), config_file);
  return std::make_unique<JinjaFormat>(
      plain, templates.contains("tool_use") ? compile(templates.at("tool_use"), config_file) : plain,
      config.named_tokens);
}

}  // namespace tandem
