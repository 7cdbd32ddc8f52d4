#include <fmt/core.h>
#include <fmt/ranges.h>

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "chat/grammar/schema/pattern.h"

namespace tandem::schema {
namespace {

// RFC 3339, with no year 0 and no leap seconds, which most parsers refuse.
std::string date_pattern() {
  const std::string by_four = "(0[48]|[2468][048]|[13579][26])";
  return R"((([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-)"
         R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|(\d\d)" +
         by_four + "|" + by_four + "00)-02-29)";
}

// RFC 4291: eight groups, or fewer around one "::".
std::string ipv6_pattern() {
  const auto groups = [](int least, int most) {
    return fmt::format("[0-9a-fA-F]{{1,4}}(:[0-9a-fA-F]{{1,4}}){{{},{}}}", least - 1, most - 1);
  };
  std::vector options{groups(8, 8)};
  for (int before = 0; before <= 7; ++before) {
    options.push_back(
        fmt::format("{}::({})?", before > 0 ? groups(before, before) : "", before < 7 ? groups(1, 7 - before) : ""));
  }
  return fmt::to_string(fmt::join(options, "|"));
}

std::map<std::string_view, std::string> format_patterns() {
  const std::string time = R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
  const std::string hours = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string label = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?";
  const std::string host = label + R"((\.)" + label + ")*";
  const std::string atom = R"([\w!#$%&'*+/=?^`{|}~-]+)";
  const std::string email = atom + R"((\.)" + atom + ")*@" + host + R"(\.[a-zA-Z]{2,})";
  // RFC 3986.
  const auto uri_code = [](const char* more) {
    return fmt::format(R"(([\w.~!$&'()*+,;={}-]|%[0-9a-fA-F]{{2}}))", more);
  };
  const std::string segments = "(/" + uri_code(":@") + "*)*";
  const std::string authority =
      "//(" + uri_code(":") + "*@)?(" + uri_code("") + R"(*|\[()" + ipv6_pattern() + R"()\])(:\d*)?)" + segments;
  const std::string query = R"((\?)" + uri_code(":@/?") + "*)?(#" + uri_code(":@/?") + "*)?";
  const std::string path = "/?(" + uri_code(":@") + "+" + segments + ")?";
  const std::string uri = "[a-zA-Z][a-zA-Z0-9+.-]*:(" + authority + "|" + path + ")" + query;
  const std::string reference = uri + "|(" + authority + "|/" + "(" + uri_code(":@") + "+" + segments + ")?|" +
                                uri_code("@") + "+" + segments + ")?" + query;
  const std::string pointer = "(/([^/~]|~[01])*)*";
  return {{"date", date_pattern()},
          {"time", time},
          {"date-time", date_pattern() + "T" + time},
          {"duration", R"(P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)()" + hours + ")?|" + hours + R"(|\d+W))"},
          {"email", email},
          {"idn-email", email},
          {"hostname", host},
          {"idn-hostname", host},
          {"ipv4", octet + R"((\.)" + octet + "){3}"},
          {"ipv6", ipv6_pattern()},
          {"uuid", "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"},
          {"uri", uri},
          {"iri", uri},
          {"uri-reference", reference},
          {"iri-reference", reference},
          {"uri-template", "(" + uri_code(":@/?#") + R"(|\{[+#./;?&]?\w+\*?(,\w+\*?)*\})*)"},
          {"json-pointer", pointer},
          {"relative-json-pointer", R"((0|[1-9]\d*)(#|)" + pointer + ")"}};
}

}  // namespace

Strings format_strings(std::string_view name) {
  constexpr int kLongestLabel = 63;  // of a host name. As a bound on the whole name, it needs no states
  static const auto patterns = format_patterns();
  if (name == "regex") throw Unenforceable("cannot be enforced when it is regex");
  const auto pattern = patterns.find(name);
  if (pattern == patterns.end()) return {};

  static std::mutex mutex;
  static std::map<std::string_view, Language> languages;
  const std::scoped_lock lock(mutex);
  Language& language = languages[pattern->first];
  if (!language) language = pattern_language("^(" + pattern->second + ")$", Reading::kStandard);
  return {language, 0, name.ends_with("hostname") ? kLongestLabel : kUnlimited};
}

}  // namespace tandem::schema
