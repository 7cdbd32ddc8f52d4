#include "server/json.h"

#include <nlohmann/json.hpp>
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
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t& value) override { return add(std::move(value)); }
  bool start_object(size_t /*size*/) override { return open(); }
  bool start_array(size_t /*size*/) override { return open(); }
  bool end_array() override { return add(close().values); }

  bool key(string_t& name) override {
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
    const std::string_view message = error.what();
    fail<BadRequest>("The body is not valid JSON: {}", message.substr(message.find("] ") + 2, 200));
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool add(Json value) {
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
};

}  // namespace

Json parse_json(std::string_view text) {
  Builder builder;
  Json::sax_parse(text, &builder);
  return builder.take();
}

Json parse_object(std::string_view body) {
  Json json = parse_json(body);
  if (!json.is_object()) fail<BadRequest>("The body must be a JSON object");
  return json;
}

std::string dump_json(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

}  // namespace tandem::server
