#include "server/json.h"

#include <charconv>
#include <nlohmann/json.hpp>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/error.h"

namespace tandem::server {
namespace {

// The library's own builder has no depth limit, and searches an ordered object once for every key it adds.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  Builder() : open_(1) {}

  Json take() { return std::move(open_.front().values.front()); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add_number(value); }
  bool number_unsigned(number_unsigned_t value) override { return add_number(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add_number(value); }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t& value) override { return add(std::move(value)); }
  bool start_object(size_t /*size*/) override { return open(); }
  bool start_array(size_t /*size*/) override { return open(); }
  bool end_array() override { return add(close().values); }

  bool key(string_t& name) override {
    count_value();
    if (open_.size() == 2) holds_token_ids_ = name == "input_ids" || name == "prompt" || name == "tokens";
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  // A repeated key keeps its first place and its last value, as in Python.
  bool end_object() override {
    Container members = close();
    Json::object_t::Container entries;
    entries.reserve(members.keys.size());
    std::unordered_map<std::string_view, size_t> places;
    for (size_t i = 0; i < members.keys.size(); ++i) {
      const auto [place, is_new] = places.try_emplace(members.keys[i], entries.size());
      if (is_new) entries.emplace_back(members.keys[i], nullptr);
      entries[place->second].second = std::move(members.values[i]);
    }
    Json object = Json::object();
    object.get_ref<Json::object_t&>().swap(entries);
    return add(std::move(object));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    // The message goes to the log, so it must not quote the body.
    std::string_view message = error.what();
    message = message.substr(0, message.find("; last read"));
    fail<BadRequest>("The body is not valid JSON: {}", message.substr(message.find("] ") + 2, 200));
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  void count_value() {
    if (++values_ > kMaxJsonValues) fail<BadRequest>("The body holds more than {} JSON values", kMaxJsonValues);
  }

  bool add_number(Json value) {
    if (!holds_token_ids_) return add(std::move(value));
    if (++token_ids_ > kMaxJsonTokenIds) fail<BadRequest>("The body holds more than {} token ids", kMaxJsonTokenIds);
    open_.back().values.push_back(std::move(value));
    return true;
  }

  bool add(Json value) {
    count_value();
    open_.back().values.push_back(std::move(value));
    return true;
  }

  bool open() {
    if (open_.size() > kMaxJsonNesting) fail<BadRequest>("The body nests deeper than {} levels", kMaxJsonNesting);
    open_.emplace_back();
    return true;
  }

  Container close() {
    Container container = std::move(open_.back());
    open_.pop_back();
    return container;
  }

  std::vector<Container> open_;  // the first one receives the whole document
  size_t values_ = 0;
  size_t token_ids_ = 0;
  bool holds_token_ids_ = false;
};

// The UTF-16 code unit that an escape such as \ud83d at the start of `text` spells, or 0.
uint16_t escaped_code_unit(std::string_view text) {
  uint16_t unit = 0;
  if (text.size() < 6 || !text.starts_with("\\u")) return 0;
  return std::from_chars(text.data() + 2, text.data() + 6, unit, 16).ptr == text.data() + 6 ? unit : 0;
}

// JavaScript and Python write such a half when a tool's output was cut inside an emoji. Nothing if there is none.
std::optional<std::string> replace_lone_surrogates(std::string_view text) {
  std::optional<std::string> mended;
  for (size_t at = text.find('\\'); at != std::string_view::npos; at = text.find('\\', at + 2)) {
    const int kind = escaped_code_unit(text.substr(at)) & 0xfc00;
    if (kind == 0xd800 && (escaped_code_unit(text.substr(at + 6)) & 0xfc00) == 0xdc00) {
      at += 6;
    } else if (kind == 0xd800 || kind == 0xdc00) {
      if (!mended) mended.emplace(text);
      mended->replace(at + 2, 4, "fffd");
    }
  }
  return mended;
}

size_t verbatim_bytes(const Json& value) {
  if (!value.is_structured()) return value.is_binary() ? value.get_binary().size() : 0;
  size_t bytes = 0;
  for (const Json& inner : value) bytes += verbatim_bytes(inner);
  return bytes;
}

std::string dump_plain(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

void write_json(const Json& value, std::string& text) {
  if (value.is_binary()) {
    text.append(reinterpret_cast<const char*>(value.get_binary().data()), value.get_binary().size());
  } else if (verbatim_bytes(value) == 0) {
    text += dump_plain(value);
  } else {
    text += value.is_object() ? '{' : '[';
    for (auto inner = value.begin(); inner != value.end(); ++inner) {
      if (value.is_object()) text.append(dump_plain(inner.key())).append(":");
      write_json(*inner, text);
      text += ',';
    }
    text.back() = value.is_object() ? '}' : ']';
  }
}

}  // namespace

Json parse_json(std::string_view text) {
  Builder builder;
  const std::optional<std::string> mended = replace_lone_surrogates(text);
  Json::sax_parse(mended ? std::string_view(*mended) : text, &builder);
  return builder.take();
}

Json parse_object(std::string_view body) {
  Json json = parse_json(body);
  if (!json.is_object()) fail<BadRequest>("The body must be a JSON object");
  return json;
}

std::string dump_json(const Json& value) {
  std::string text;
  append_json(value, text);
  return text;
}

void append_json(const Json& value, std::string& text) {
  // With a margin, so that a large text is not copied again for its last few bytes.
  const size_t bytes = verbatim_bytes(value);
  if (const size_t needed = text.size() + bytes + bytes / 4; needed > text.capacity()) text.reserve(needed);
  write_json(value, text);
}

Json verbatim_json(std::string_view text) { return Json::binary({text.begin(), text.end()}); }

void JsonListWriter::add(const Json& item) {
  if (text_.size() > 1) text_.push_back(',');
  const std::string text = dump_plain(item);
  text_.insert(text_.end(), text.begin(), text.end());
}

Json JsonListWriter::take() {
  text_.push_back(']');
  return Json::binary(std::move(text_));
}

}  // namespace tandem::server
