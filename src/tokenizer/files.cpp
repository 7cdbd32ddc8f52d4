#include "tokenizer/files.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string_view>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"

namespace tandem {
namespace {

using FileJson = nlohmann::json;

constexpr size_t kMaxStages = 32;

// Null if absent.
const FileJson& field(const FileJson& object, const char* key) {
  static const FileJson kNull;
  const auto value = object.find(key);
  return value == object.end() ? kNull : *value;
}

const std::string& text(const FileJson& object, const char* key) {
  const FileJson& value = field(object, key);
  if (!value.is_string()) fail("'{}' should be a string, and is {}", key, value.type_name());
  return value.get_ref<const std::string&>();
}

const FileJson& list(const FileJson& object, const char* key) {
  const FileJson& value = field(object, key);
  if (!value.is_array()) fail("'{}' should be an array, and is {}", key, value.type_name());
  return value;
}

bool flag(const FileJson& object, const char* key, bool fallback = false) {
  const FileJson& value = field(object, key);
  if (value.is_null()) return fallback;
  if (!value.is_boolean()) fail("'{}' should be true or false, and is {}", key, value.type_name());
  return value.get<bool>();
}

int32_t token_id(const FileJson& value, std::string_view token) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() > kMaxTokenId) {
    fail("the id of '{}' should be a whole number from 0 to {}", token, kMaxTokenId);
  }
  return value.get<int32_t>();
}

// The members of a stage that may be null, single, or a Sequence of further stages.
std::vector<const FileJson*> flatten(const FileJson& stage, const char* members) {
  std::vector<const FileJson*> flat;
  std::vector<const FileJson*> pending;
  if (!stage.is_null()) pending.push_back(&stage);
  for (size_t seen = 1; !pending.empty(); ++seen) {
    if (seen > kMaxStages) fail("more than {} {} are not supported", kMaxStages, members);
    const FileJson* next = pending.back();
    pending.pop_back();
    if (text(*next, "type") == "Sequence") {
      const FileJson& inner = list(*next, members);
      for (size_t i = inner.size(); i-- > 0;) pending.push_back(&inner[i]);
    } else {
      flat.push_back(next);
    }
  }
  return flat;
}

bool read_normalizer(const FileJson& stage) {
  const auto normalizers = flatten(stage, "normalizers");
  for (const FileJson* normalizer : normalizers) {
    const std::string& type = text(*normalizer, "type");
    if (type != "NFC") fail("the normalizer '{}' is not supported", type);
  }
  return !normalizers.empty();
}

SplitBehavior read_behavior(const std::string& name) {
  if (name == "Isolated") return SplitBehavior::kIsolated;
  if (name == "Removed") return SplitBehavior::kRemoved;
  if (name == "MergedWithPrevious") return SplitBehavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return SplitBehavior::kMergedWithNext;
  if (name == "Contiguous") return SplitBehavior::kContiguous;
  fail("the Split behavior '{}' is not supported", name);
}

SplitStep read_step(const FileJson& step) {
  const std::string& type = text(step, "type");
  if (type == "Split") {
    const FileJson& pattern = field(step, "pattern");
    return {
        .pattern = pattern.contains("String") ? Regex::literal(text(pattern, "String")) : Regex(text(pattern, "Regex")),
        .behavior = read_behavior(text(step, "behavior")),
        .invert = flag(step, "invert")};
  }
  if (type == "Digits") return {.pattern = Regex(flag(step, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)")};
  if (type != "ByteLevel") fail("the pre-tokenizer '{}' is not supported", type);
  SplitStep byte_level{.add_prefix_space = flag(step, "add_prefix_space", true)};
  if (flag(step, "use_regex", true)) byte_level.pattern.emplace(kByteLevelPattern);
  return byte_level;
}

bool is_byte_level(const FileJson* stage) { return text(*stage, "type") == "ByteLevel"; }

std::vector<SplitStep> read_pre_tokenizer(const FileJson& stage) {
  const auto members = flatten(stage, "pretokenizers");
  std::vector<SplitStep> steps;
  steps.reserve(members.size());
  for (const FileJson* member : members) steps.push_back(read_step(*member));
  if (std::ranges::count_if(members, is_byte_level) != 1 || !is_byte_level(members.back())) {
    fail("a pre-tokenizer that does not end with its only ByteLevel step is not supported");
  }
  return steps;
}

void check_decoder(const FileJson& stage) {
  const auto decoders = flatten(stage, "decoders");
  for (const FileJson* decoder : decoders) {
    if (!is_byte_level(decoder)) fail("the decoder '{}' is not supported", text(*decoder, "type"));
  }
  if (decoders.size() != 1) fail("there should be one ByteLevel decoder, and there are {}", decoders.size());
}

std::pair<std::string, std::string> read_merge(const FileJson& merge) {
  if (merge.is_array() && merge.size() == 2) return {merge[0].get<std::string>(), merge[1].get<std::string>()};
  const std::string both = merge.is_string() ? merge.get<std::string>() : "";
  if (std::ranges::count(both, ' ') != 1) fail(R"(a merge should be "left right" or ["left", "right"])");
  const size_t space = both.find(' ');
  return {both.substr(0, space), both.substr(space + 1)};
}

BpeModel read_model(const FileJson& json) {
  // Early files leave out the type.
  if (!json.contains("merges") || json.contains("type")) {
    if (text(json, "type") != "BPE") fail("the model '{}' is not supported", text(json, "type"));
  }
  for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const FileJson& value = field(json, key);
    if (!value.is_null() && value != 0 && value != "") fail("BPE with {} is not supported", key);
  }
  BpeModel model{.ignore_merges = flag(json, "ignore_merges"),
                 .has_unknown_token = !field(json, "unk_token").is_null() || flag(json, "byte_fallback")};
  const FileJson& vocab = field(json, "vocab");
  if (!vocab.is_object() || vocab.empty()) fail("'vocab' should be an object of tokens and their ids");
  model.vocab.reserve(vocab.size());
  for (const auto& [spelling, id] : vocab.items()) model.vocab.emplace(spelling, token_id(id, spelling));
  for (const FileJson& merge : list(json, "merges")) model.merges.push_back(read_merge(merge));
  return model;
}

AddedToken read_added_token(const FileJson& token, const FileJson& id) {
  const std::string& content = text(token, "content");
  if (content.empty()) fail("an added token is empty");
  if (flag(token, "single_word")) fail("single_word on the added token '{}' is not supported", content);
  const bool special = flag(token, "special");
  return {.content = content,
          .id = token_id(id, content),
          .special = special,
          .normalized = flag(token, "normalized", !special),
          .lstrip = flag(token, "lstrip"),
          .rstrip = flag(token, "rstrip")};
}

void read_template(const FileJson& processor, TokenizerFile& tokenizer) {
  int sequences = 0;
  for (const FileJson& piece : list(processor, "single")) {
    if (piece.contains("Sequence")) {
      ++sequences;
      continue;
    }
    const std::string& name = text(field(piece, "SpecialToken"), "id");
    for (const FileJson& id : list(field(field(processor, "special_tokens"), name.c_str()), "ids")) {
      (sequences == 0 ? tokenizer.prefix : tokenizer.suffix).push_back(token_id(id, name));
    }
  }
  if (sequences != 1) fail("a TemplateProcessing that holds the text {} times is not supported", sequences);
}

void read_post_processor(const FileJson& stage, TokenizerFile& tokenizer) {
  int templates = 0;
  for (const FileJson* processor : flatten(stage, "processors")) {
    if (is_byte_level(processor)) continue;  // it only moves offsets
    const std::string& type = text(*processor, "type");
    if (type != "TemplateProcessing") fail("the post-processor '{}' is not supported", type);
    if (++templates > 1) fail("a second TemplateProcessing is not supported");
    read_template(*processor, tokenizer);
  }
}

TokenizerFile to_tokenizer(const FileJson& json) {
  TokenizerFile tokenizer;
  tokenizer.model = read_model(field(json, "model"));
  tokenizer.nfc = read_normalizer(field(json, "normalizer"));
  tokenizer.steps = read_pre_tokenizer(field(json, "pre_tokenizer"));
  check_decoder(field(json, "decoder"));
  read_post_processor(field(json, "post_processor"), tokenizer);
  for (const FileJson& token : field(json, "added_tokens")) {
    tokenizer.added_tokens.push_back(read_added_token(token, field(token, "id")));
  }
  return tokenizer;
}

// As in SGLang, add_bos_token counts for the classes that read it in transformers 4, where it was on by default.
bool adds_bos(const FileJson& config) {
  if (field(config, "tokenizer_class").is_null()) return flag(config, "add_bos_token");
  const std::string& name = text(config, "tokenizer_class");
  const bool reads_it = name.starts_with("LlamaTokenizer") || name.starts_with("CodeLlamaTokenizer") ||
                        name.starts_with("GemmaTokenizer") || name == "CohereTokenizerFast";
  return reads_it && flag(config, "add_bos_token", true);
}

TokenizerConfig to_config(const FileJson& json) {
  if (flag(json, "split_special_tokens")) fail("split_special_tokens is not supported");
  TokenizerConfig config{.adds_bos = adds_bos(json)};
  for (const char* name :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    const FileJson& token = field(json, name);
    if (!token.is_null()) config.named_tokens[name] = token.is_object() ? text(token, "content") : text(json, name);
  }
  for (const auto& [id, token] : field(json, "added_tokens_decoder").items()) {
    config.added_tokens.push_back(read_added_token(token, FileJson::parse(id, nullptr, /*allow_exceptions=*/false)));
  }
  const FileJson& templates = field(json, "chat_template");
  if (templates.is_array()) {
    for (const FileJson& entry : templates) config.chat_templates[text(entry, "name")] = text(entry, "template");
  } else if (!templates.is_null()) {
    config.chat_templates["default"] = text(json, "chat_template");
  }
  return config;
}

template <class Result>
Result read_json_file(const std::filesystem::path& file, Result (*convert)(const FileJson&)) {
  const FileJson json = parse_json_object(read_small_file(file, kMaxTokenizerFileBytes), file.string());
  try {
    return convert(json);
  } catch (const FileJson::exception& error) {
    fail("{} is damaged: {:.200}. Download it again.", file.string(), error.what());
  } catch (const Error& error) {
    fail("{}: {}. Use the model's published file, if it is a byte-level BPE tokenizer.", file.string(), error.what());
  }
}

}  // namespace

TokenizerFile read_tokenizer_file(const std::filesystem::path& file) { return read_json_file(file, to_tokenizer); }

TokenizerConfig read_tokenizer_config(const std::filesystem::path& file) {
  return std::filesystem::exists(file) ? read_json_file(file, to_config) : TokenizerConfig{};
}

}  // namespace tandem
