#include "tools/eval/gsm8k.h"

#include <atomic>
#include <cmath>
#include <fstream>
#include <future>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "net/http_client.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

constexpr uintmax_t kMaxDataBytes = 100'000'000;
constexpr size_t kMaxReplyBytes = size_t{16} << 20;
constexpr int kJsonVersion = 1;

struct Problem {
  std::string question;
  std::string answer;

  [[nodiscard]] std::string prompt() const { return "Question: " + question + "\nAnswer:"; }
};

struct Attempt {
  std::string text;
  int tokens = 0;
};

std::vector<Problem> read_problems(const std::filesystem::path& file) {
  std::ifstream lines(file);
  if (!lines || !is_regular_file(file) || file_size(file) > kMaxDataBytes) {
    fail("--data {} is not a readable file of at most 100 MB; give GSM8K's test.jsonl", file.string());
  }
  std::vector<Problem> problems;
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    try {
      const auto row = nlohmann::json::parse(line);
      problems.push_back({row.at("question"), row.at("answer")});
    } catch (const Json::exception&) {
      problems.emplace_back();
    }
    if (!last_number(problems.back().answer)) {
      fail(R"({}: line {} is not like {{"question": "...", "answer": "... #### 18"}}; mend it)", file.string(), number);
    }
  }
  return problems;
}

Attempt ask(const Gsm8kOptions& options, const std::string& prompt) {
  const Json sampling{{"temperature", 0},
                      {"max_new_tokens", options.max_new_tokens},
                      {"stop", {"Question", "Assistant:", "<|separator|>"}}};
  std::string body;
  const HttpClientResponse response =
      send_request({.url = options.url + "/generate",
                    .bearer_token = options.api_key,
                    .sink =
                        [&](const HttpClientResponse& /*head*/, std::string_view piece) {
                          body += piece;
                          if (body.size() > kMaxReplyBytes) fail("{} sent over 16 MiB for one question", options.url);
                        },
                    .json_body = Json{{"text", prompt}, {"sampling_params", sampling}}.dump()});
  if (!response.failure.empty()) fail("no answer from {}: {}. Check --host and --port", options.url, response.failure);
  if (response.status != 200) fail("{} answered {}: {:.300}", options.url, response.status, response.error_body);
  try {
    const auto reply = nlohmann::json::parse(body);
    return {reply.at("text"), reply.at("meta_info").at("completion_tokens")};
  } catch (const Json::exception&) {
    fail("{}/generate did not answer as SGLang does; check --host and --port", options.url);
  }
}

std::vector<Attempt> ask_all(const Gsm8kOptions& options, const std::string& examples,
                             std::span<const Problem> problems) {
  std::vector<Attempt> attempts(problems.size());
  std::atomic<size_t> next = 0;
  std::atomic<size_t> done = 0;
  const auto work = [&] {
    try {
      for (size_t index = next++; index < problems.size(); index = next++) {
        attempts[index] = ask(options, examples + problems[index].prompt());
        if (const size_t count = ++done; count % 50 == 0) log::info("{} of {} answered", count, problems.size());
      }
    } catch (...) {
      next = problems.size();
      throw;
    }
  };
  std::vector<std::future<void>> workers(std::min<size_t>(options.parallel, problems.size()));
  for (auto& worker : workers) worker = std::async(std::launch::async, work);
  for (auto& worker : workers) worker.get();
  return attempts;
}

}  // namespace

std::optional<std::string> last_number(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789";
  std::string plain(text);
  std::erase(plain, ',');
  const size_t last = plain.find_last_of(kDigits);
  if (last == std::string::npos) return std::nullopt;
  const size_t first = std::min(last, plain.find_first_not_of('0', plain.find_last_not_of(kDigits, last) + 1));
  return plain.substr(first, last + 1 - first);
}

// As in SGLang's client, the examples are the file's first problems, and are scored too.
void run_gsm8k(const Gsm8kOptions& options) {
  std::vector<Problem> problems = read_problems(options.data);
  if (std::ssize(problems) < std::max(options.shots, 1)) {
    fail("{} has {} problems, which is too few; lower --num-shots, or give GSM8K's test.jsonl", options.data.string(),
         problems.size());
  }
  std::string examples;
  for (const Problem& shot : std::span(problems).first(options.shots))
    examples += shot.prompt() + " " + shot.answer + "\n\n";
  problems.resize(std::min<size_t>(problems.size(), options.questions.value_or(problems.size())));

  const double start = monotonic_seconds();
  const std::vector<Attempt> attempts = ask_all(options, examples, problems);
  const double seconds = monotonic_seconds() - start;

  double correct = 0;
  double invalid = 0;
  double tokens = 0;
  Json answers = Json::array();
  for (size_t i = 0; i < problems.size(); ++i) {
    const std::optional<std::string> number = last_number(attempts[i].text);
    const bool is_correct = number == last_number(problems[i].answer);
    correct += is_correct ? 1 : 0;
    invalid += number ? 0 : 1;
    tokens += attempts[i].tokens;
    answers.push_back({{"text", attempts[i].text}, {"correct", is_correct}});
  }
  const auto count = static_cast<double>(problems.size());
  const double accuracy = correct / count;
  if (options.json) {
    const Json report{{"version", kJsonVersion},          {"questions", problems.size()},
                      {"shots", options.shots},           {"accuracy", accuracy},
                      {"invalid", invalid / count},       {"seconds", seconds},
                      {"tokens_per_s", tokens / seconds}, {"answers", std::move(answers)}};
    fmt::print("{}\n", report.dump(2));
    return;
  }
  fmt::print("Accuracy: {:.3f} (standard error {:.3f}; {} questions, {} shots)\n", accuracy,
             std::sqrt(accuracy * (1 - accuracy) / count), problems.size(), options.shots);
  fmt::print("Invalid: {:.3f}\nLatency: {:.3f} s\nOutput throughput: {:.3f} token/s\n", invalid / count, seconds,
             tokens / seconds);
}

}  // namespace tandem
