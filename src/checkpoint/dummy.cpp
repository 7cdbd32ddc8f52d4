#include "checkpoint/dummy.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>
#include <variant>

#include "base/error.h"

namespace tandem {
namespace {

using Fill = TensorSpec::Fill;

// Word `index` of a SplitMix64 stream.
uint64_t random_word(uint64_t seed, uint64_t index) {
  uint64_t x = seed + (index + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

uint64_t seed_of(std::string_view name) {
  uint64_t seed = 0;
  for (const unsigned char c : name) seed = random_word(seed, c);
  return seed;
}

// Every element is `base + (random bits & mask)`. A float's code grows with the logarithm of its value, so this
// spreads values over a few octaves, with no arithmetic on floats and eight bytes at a time.
struct Pattern {
  int element_bytes;
  uint64_t mask;
  uint64_t base;
};

struct FloatType {
  int bytes;
  int mantissa_bits;
  int bias;
  uint64_t largest_code;

  [[nodiscard]] double value(uint64_t code) const {
    const uint64_t one = uint64_t{1} << mantissa_bits;
    const auto exponent = static_cast<int>(code / one);
    const uint64_t significand = code % one + (exponent > 0 ? one : 0);
    return std::ldexp(static_cast<double>(significand), std::max(exponent, 1) - bias - mantissa_bits);
  }

  // The root mean square of `count` codes from `first` on.
  [[nodiscard]] double rms(uint64_t first, uint64_t count) const {
    const uint64_t samples = std::min<uint64_t>(count, 32);
    const uint64_t step = count / samples;
    double sum = 0;
    for (uint64_t i = 0; i < samples; ++i) {
      const double sample = value(first + i * step + step / 2);
      sum += sample * sample;
    }
    return std::sqrt(sum / static_cast<double>(samples));
  }
};

constexpr FloatType kF32{4, 23, 127, 0x7f7fffff};
constexpr FloatType kBf16{2, 7, 127, 0x7f7f};
constexpr FloatType kE4m3{1, 3, 7, 0x7e};

Pattern float_pattern(const FloatType& type, Fill fill, double magnitude) {
  if (magnitude == 0) return {type.bytes, 0, 0};
  const bool centred = fill == Fill::kCentred;
  const uint64_t octaves = centred ? 4 : 1;
  const uint64_t count = octaves << type.mantissa_bits;
  uint64_t low = 0;
  uint64_t high = type.largest_code + 1 - count;
  while (low < high) {
    const uint64_t middle = (low + high) / 2;
    if (type.rms(middle, count) < magnitude) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  const double ratio = type.rms(low, count) / magnitude;
  ensure(ratio > 1 / 1.5 && ratio < 1.5, "a dummy tensor's dtype can hold its magnitude");
  const uint64_t sign = centred ? uint64_t{1} << (8 * type.bytes - 1) : 0;
  return {type.bytes, sign | (count - 1), low};
}

Pattern pattern_for(const TensorSpec& spec) {
  ensure(std::isfinite(spec.magnitude) && spec.magnitude >= 0, "a dummy tensor's magnitude is finite and not negative");
  if (spec.fill == Fill::kCentred || spec.fill == Fill::kPositive) {
    if (spec.dtype == "F32") return float_pattern(kF32, spec.fill, spec.magnitude);
    if (spec.dtype == "BF16") return float_pattern(kBf16, spec.fill, spec.magnitude);
    if (spec.dtype == "F8_E4M3") return float_pattern(kE4m3, spec.fill, spec.magnitude);
  }
  if (spec.dtype == "F8_E8M0" && spec.fill == Fill::kPositive) {
    return {1, 1, static_cast<uint64_t>(std::clamp(std::ilogb(spec.magnitude), -127, 126) + 127)};
  }
  if (spec.fill == Fill::kAnyBits) return spec.dtype == "I32" ? Pattern{4, 0xffffffff, 0} : Pattern{1, 0xff, 0};
  fail<std::logic_error>("internal error, please report it: no dummy values for {} as {}", spec.name, spec.dtype);
}

uint64_t repeat_over_word(uint64_t element, int element_bytes) {
  for (int bits = 8 * element_bytes; bits < 64; bits *= 2) element |= element << bits;
  return element;
}

void fill_pattern(const Pattern& pattern, uint64_t seed, uint64_t offset, std::span<std::byte> destination) {
  const uint64_t mask = repeat_over_word(pattern.mask, pattern.element_bytes);
  const uint64_t base = repeat_over_word(pattern.base, pattern.element_bytes);
  uint64_t index = offset / 8;
  const auto emit = [&](size_t skipped, size_t count) {
    const uint64_t word = ((random_word(seed, index++) & mask) + base) >> (8 * skipped);
    std::memcpy(destination.data(), &word, count);
    destination = destination.subspan(count);
  };
  if (offset % 8 != 0) emit(offset % 8, std::min(8 - offset % 8, destination.size()));
  while (destination.size() >= 8) emit(0, 8);
  if (!destination.empty()) emit(0, destination.size());
}

struct IdRows {
  uint64_t length;
  uint64_t limit;
};

void fill_ids(const IdRows& rows, uint64_t seed, uint64_t offset, std::span<std::byte> destination) {
  const uint64_t row_bytes = rows.length * sizeof(uint64_t);
  std::vector<uint64_t> ids;
  while (!destination.empty()) {
    const uint64_t row_seed = random_word(seed, offset / row_bytes);
    ids.clear();
    for (uint64_t draw = 0; ids.size() < rows.length; ++draw) {
      const uint64_t id = random_word(row_seed, draw) % rows.limit;
      if (std::ranges::find(ids, id) == ids.end()) ids.push_back(id);
    }
    const auto rest = std::as_bytes(std::span(ids)).subspan(offset % row_bytes);
    const size_t count = std::min(rest.size(), destination.size());
    std::memcpy(destination.data(), rest.data(), count);
    destination = destination.subspan(count);
    offset += count;
  }
}

struct DummyTensor {
  TensorInfo info;
  uint64_t seed;
  uint64_t bytes;
  std::variant<Pattern, IdRows> values;
};

DummyTensor make_tensor(const TensorSpec& spec, std::string location) {
  uint64_t elements = 1;
  for (const int64_t extent : spec.shape) elements *= extent;
  TensorInfo info{spec.name, spec.dtype, spec.shape, std::move(location)};
  if (spec.dtype == "I64" && spec.fill == Fill::kDistinctIds) {
    const IdRows rows{spec.shape.empty() ? 1 : static_cast<uint64_t>(spec.shape.back()),
                      static_cast<uint64_t>(spec.magnitude)};
    ensure(rows.length <= rows.limit, "there are enough ids for a row of different ones");
    return {std::move(info), seed_of(spec.name), elements * sizeof(int64_t), rows};
  }
  const Pattern pattern = pattern_for(spec);
  return {std::move(info), seed_of(spec.name), elements * pattern.element_bytes, pattern};
}

class DummyCheckpoint final : public Checkpoint {
 public:
  const TensorInfo* find(const TensorSpec& published) override {
    const std::scoped_lock lock(mutex_);
    return &tensors_.try_emplace(published.name, make_tensor(published, location())).first->second.info;
  }

  [[nodiscard]] bool contains(const std::string& /*name*/) const override { return false; }
  [[nodiscard]] Container container() const override { return Container::kDummy; }
  [[nodiscard]] std::vector<std::string> unused() const override { return {}; }

  void read(const TensorInfo& info, uint64_t offset, std::span<std::byte> destination) const override {
    const DummyTensor& tensor = named(info.name);
    ensure(offset <= tensor.bytes && destination.size() <= tensor.bytes - offset, "a read lies within its tensor");
    if (destination.empty()) return;
    if (const auto* pattern = std::get_if<Pattern>(&tensor.values)) {
      fill_pattern(*pattern, tensor.seed, offset, destination);
    } else {
      fill_ids(std::get<IdRows>(tensor.values), tensor.seed, offset, destination);
    }
  }

  [[nodiscard]] std::string location() const override { return "dummy weights"; }

 private:
  const DummyTensor& named(const std::string& name) const {
    const std::shared_lock lock(mutex_);
    return tensors_.at(name);
  }

  mutable std::shared_mutex mutex_;
  std::unordered_map<std::string, DummyTensor> tensors_;
};

}  // namespace

std::unique_ptr<Checkpoint> make_dummy_checkpoint() { return std::make_unique<DummyCheckpoint>(); }

}  // namespace tandem
