#include "text/chat_format.h"

#include <cstdint>

#include "base/error.h"
#include "checkpoint/file.h"
#include "checkpoint/model_files.h"
#include "text/deepseek_v32_format.h"
#include "text/deepseek_v4_format.h"
#include "text/jinja_format.h"
#include "text/tokenizer_sources.h"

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

std::unique_ptr<ChatFormat> built_in_format(const fs::path& model) {
  if (!is_gguf(model) && !fs::exists(model / "config.json")) return nullptr;
  const Config config = load_model_config(model);
  const std::string family = config.text("model_type", "");
  if (family == "deepseek_v32") return std::make_unique<DeepseekV32Format>();
  if (family != "deepseek_v4") return nullptr;
  // Only its draft model's settings tell the later release from the first.
  using Release = DeepseekV4Format::Release;
  return std::make_unique<DeepseekV4Format>(config.has("dspark_block_size") ? Release::k0731 : Release::kOriginal);
}

}  // namespace

std::unique_ptr<ChatFormat> load_chat_format(const fs::path& model, const std::optional<fs::path>& template_file) {
  const fs::path config_file = is_gguf(model) ? model : model / "tokenizer_config.json";
  const TokenizerConfig config = load_tokenizer_config(model);

  const fs::path file = template_file.value_or(model / "chat_template.jinja");
  // V4 has no official template. In V3.2's family, V3.2-Exp has one.
  const bool v4_folder = !is_gguf(model) && fs::exists(model / "config.json") &&
                         load_model_config(model).text("model_type", "") == "deepseek_v4";
  if (v4_folder && !template_file) return built_in_format(model);
  if (template_file || fs::exists(file)) {
    const JinjaTemplate only = compile(read_small_file(file, kMaxTemplateBytes), file);
    return std::make_unique<JinjaFormat>(only, only, config.named_tokens);
  }

  const auto& templates = config.chat_templates;
  if (templates.empty()) return built_in_format(model);
  if (!templates.contains("default")) {
    fail("{} has no chat template named 'default'. Give one with --chat-template.", config_file.string());
  }
  const JinjaTemplate plain = compile(templates.at("default"), config_file);
  return std::make_unique<JinjaFormat>(
      plain, templates.contains("tool_use") ? compile(templates.at("tool_use"), config_file) : plain,
      config.named_tokens);
}

}  // namespace tandem
