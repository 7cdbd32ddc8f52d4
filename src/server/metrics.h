#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

#include "engine/generator.h"

namespace tandem::server {

// What the server has done, under SGLang's names. Each sequence counts as a request. Safe from any thread.
class Metrics {
 public:
  void count_prompt(size_t tokens, int cached_tokens, double seconds_to_first_token);
  // With the time since the one before, unless it is the first.
  void count_token(std::optional<double> seconds);
  void count_finished(double seconds);

  // In Prometheus's text format.
  [[nodiscard]] std::string render(std::string_view model_name, const ModelInfo& model,
                                   const EngineStats& engine) const;

 private:
  static constexpr std::array kBounds{0.002, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15,  0.3,   0.6,
                                      1.0,   2.0,   5.0,  10.0, 30.0, 60.0, 300.0, 1800.0};
  static constexpr int kRateSeconds = 5;

  struct Histogram {
    std::array<uint64_t, kBounds.size()> at_most{};
    uint64_t count = 0;
    double sum = 0;
    void add(double seconds);
  };
  struct Second {
    int64_t time = 0;
    uint64_t tokens = 0;
  };
  class Writer;

  [[nodiscard]] double recent_tokens_per_second() const;

  mutable std::mutex mutex_;
  uint64_t prompt_tokens_ = 0;
  uint64_t cached_tokens_ = 0;
  uint64_t generated_tokens_ = 0;
  std::array<Second, kRateSeconds + 1> recent_;
  Histogram first_token_;
  Histogram between_tokens_;
  Histogram whole_;
};

}  // namespace tandem::server
