#include "tokenizer/sources.h"

#include <charconv>

#include "base/error.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/model_files.h"
#include "tokenizer/utf8.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTokensKey = "tokenizer.ggml.tokens";

// Neither GGUF nor tiktoken's file holds the split patterns. They go by llama.cpp's name for the tokenizer.
struct Splitting {
  std::vector<std::string> patterns;
  bool nfc = false;
  bool ignore_merges = false;
};

std::optional<Splitting> splitting_named(std::string_view name) {
  const std::string endings = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  const auto by_words = [&](const char* digits) {
    return endings + "|" + lead + R"(\p{L}+|)" + digits + R"(| ?[^\s\p{L}\p{N}]+[\r\n]*)" + spaces;
  };
  const auto by_case = [&](const std::string& big, const std::string& small, const char* after_marks) {
    return fmt::format(R"({0}{1}*{2}+{3}?|{0}{1}+{2}*{3}?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+{4}*{5})", lead, big,
                       small, endings, after_marks, spaces);
  };
  const auto not_han = [](const std::string& letters) { return R"((?:(?!\p{Han}))" + letters + ")"; };

  if (name == "deepseek-v3" || name == "joyai-llm") {
    return {
        {{R"(\p{N}{1,3})", R"([\x{4E00}-\x{9FA5}\x{3040}-\x{309F}\x{30A0}-\x{30FF}]+)",
          R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*)" +
              spaces}}};
  }
  if (name == "glm4" || name == "llama-bpe") return {{.patterns = {by_words(R"(\p{N}{1,3})")}, .ignore_merges = true}};
  if (name == "qwen2") return {{.patterns = {by_words(R"(\p{N})")}, .nfc = true}};
  if (name == "qwen35") {
    return {{.patterns = {endings + "|" + lead + R"([\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)" + spaces},
             .nfc = true}};
  }
  if (name == "minimax-m2") return {{.patterns = {by_case(upper, lower, R"([\r\n/])")}, .nfc = true}};
  if (name == "kimi-k2") {
    return {
        {.patterns = {R"(\p{Han}+|)" + by_case(not_han(upper), not_han(lower), R"([\r\n])")}, .ignore_merges = true}};
  }
  if (name == "smollm") return {{{R"(\p{N})", std::string(kByteLevelPattern)}}};
  // Granite goes by "refact", though unlike that model it does not set digits apart.
  if (name == "olmo" || name == "gpt-2" || name == "refact")
    return {{.patterns = {std::string(kByteLevelPattern)}, .nfc = name == "olmo"}};
  return std::nullopt;
}

// Nothing if the name is unknown.
std::optional<TokenizerFile> empty_tokenizer(std::string_view name) {
  const std::optional<Splitting> splitting = splitting_named(name);
  if (!splitting) return std::nullopt;
  TokenizerFile tokenizer{.nfc = splitting->nfc};
  for (const std::string& pattern : splitting->patterns) tokenizer.steps.push_back({.pattern = Regex(pattern)});
  tokenizer.model.ignore_merges = splitting->ignore_merges;
  tokenizer.model.merges_by_id = name == "kimi-k2";
  return tokenizer;
}

std::optional<std::string> from_base64(std::string_view text) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  uint32_t bits = 0;
  int count = 0;
  for (const char digit : text.substr(0, text.find('='))) {
    const size_t value = kDigits.find(digit);
    if (value == std::string_view::npos) return std::nullopt;
    bits = bits << 6 | value;
    count += 6;
    if (count < 8) continue;
    count -= 8;
    bytes += static_cast<char>(bits >> count);
  }
  return bytes;
}

// A line is a token in base64, and its rank. The special tokens are in tokenizer_config.json.
TokenizerFile read_kimi_ranks(const fs::path& file) {
  const std::string content = read_small_file(file, kMaxTokenizerFileBytes);
  refuse_lfs_pointer(content, file.string());
  TokenizerFile tokenizer = empty_tokenizer("kimi-k2").value_or(TokenizerFile{});
  int number = 0;
  for (std::string_view rest = content; !rest.empty();) {
    std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(rest.size(), line.size() + 1));
    ++number;
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (line.empty()) continue;
    const size_t space = line.find(' ');
    const std::string bytes = from_base64(line.substr(0, space)).value_or("");
    int32_t id = -1;
    const char* end = std::from_chars(line.data() + space + 1, line.data() + line.size(), id).ptr;
    if (bytes.empty() || end != line.data() + line.size() || id < 0 || id > kMaxTokenId ||
        !tokenizer.model.vocab.emplace(spelling_of(bytes), id).second) {
      fail("{} is damaged: line {} is no new token with a rank. Download it again.", file.string(), number);
    }
  }
  if (tokenizer.model.vocab.empty()) fail("{} is empty. Download it again.", file.string());
  return tokenizer;
}

std::optional<int> named_id(const Config& metadata, std::string_view name, size_t tokens) {
  const std::string key = fmt::format("tokenizer.ggml.{}_token_id", name);
  return metadata.has(key) ? std::optional(metadata.integer(key, 0, static_cast<int>(tokens) - 1)) : std::nullopt;
}

TokenizerFile gguf_vocabulary(const Config& metadata) {
  enum TokenType : uint8_t { kUnknown = 2, kControl = 3, kUserDefined = 4, kUnused = 5 };
  const auto refuse = [&](std::string_view key) {
    metadata.refuse(key,
                    fmt::format("is {:.60}, which is not supported; give the published tokenizer with --tokenizer-path",
                                metadata.text(key)));
  };
  if (metadata.text("tokenizer.ggml.model") != "gpt2") refuse("tokenizer.ggml.model");
  TokenizerFile tokenizer = empty_tokenizer(metadata.text("tokenizer.ggml.pre")).value_or(TokenizerFile{});
  if (tokenizer.steps.empty()) refuse("tokenizer.ggml.pre");

  const std::vector<std::string> tokens = metadata.texts(kTokensKey);
  const std::vector<int> types = metadata.integers("tokenizer.ggml.token_type");
  if (tokens.empty() || types.size() != tokens.size())
    metadata.refuse(kTokensKey, "must each have a type; convert the model again");
  for (int32_t id = 0; id < std::ssize(tokens); ++id) {
    if (types[id] == kUnused || tokens[id].empty()) continue;
    if (!utf8::is_valid(tokens[id])) metadata.refuse(kTokensKey, "must be UTF-8; convert the model again");
    const bool special = types[id] == kControl || types[id] == kUnknown;
    const bool added = special || types[id] == kUserDefined;
    if (added) {
      tokenizer.added_tokens.push_back({.content = tokens[id], .id = id, .special = special, .normalized = false});
    }
    // An added token is plain text. Where that is also its byte-level spelling, it may be the result of a merge.
    if (!added || spelling_of(tokens[id]) == tokens[id]) tokenizer.model.vocab.emplace(tokens[id], id);
  }
  for (const std::string& merge : metadata.texts("tokenizer.ggml.merges")) {
    const size_t space = merge.find(' ');
    tokenizer.model.merges.emplace_back(merge.substr(0, space), merge.substr(space + 1));
  }
  for (const auto& [name, ids] : {std::pair{"bos", &tokenizer.prefix}, {"eos", &tokenizer.suffix}}) {
    const std::optional<int> id = named_id(metadata, name, tokens.size());
    if (id && metadata.flag(fmt::format("tokenizer.ggml.add_{}_token", name), false)) ids->push_back(*id);
  }
  return tokenizer;
}

TokenizerConfig gguf_tokenizer_config(const Config& metadata) {
  TokenizerConfig config;
  const std::vector<std::string> tokens = metadata.texts(kTokensKey);
  for (const auto& [name, published] :
       {std::pair{"bos", "bos_token"}, {"eos", "eos_token"}, {"unknown", "unk_token"}, {"padding", "pad_token"}}) {
    if (const auto id = tokens.empty() ? std::nullopt : named_id(metadata, name, tokens.size()))
      config.named_tokens[published] = tokens[*id];
  }
  for (const auto& [key, name] :
       {std::pair{"tokenizer.chat_template", "default"}, {"tokenizer.chat_template.tool_use", "tool_use"}}) {
    if (metadata.has(key)) config.chat_templates[name] = metadata.text(key);
  }
  return config;
}

}  // namespace

fs::path vocabulary_file(const fs::path& model) {
  if (is_gguf(model)) return model;
  const bool has_only_ranks = !fs::exists(model / "tokenizer.json") && fs::exists(model / "tiktoken.model");
  return model / (has_only_ranks ? "tiktoken.model" : "tokenizer.json");
}

TokenizerFile load_vocabulary(const fs::path& model) {
  if (is_gguf(model)) return gguf_vocabulary(Gguf(model).metadata());
  const fs::path file = vocabulary_file(model);
  return file.extension() == ".json" ? read_tokenizer_file(file) : read_kimi_ranks(file);
}

TokenizerConfig load_tokenizer_config(const fs::path& model) {
  return is_gguf(model) ? gguf_tokenizer_config(Gguf(model).metadata())
                        : read_tokenizer_config(model / "tokenizer_config.json");
}

}  // namespace tandem
