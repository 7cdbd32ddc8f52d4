#include "checkpoint/gguf/header.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace tandem {
namespace {

using Json = nlohmann::json;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr uint64_t kMaxValues = 4'000'000;  // of keys, array elements and tensors together
constexpr uint32_t kMaxGgufDimensions = 4;
constexpr uint64_t kMaxElements = uint64_t{1} << 48;

constexpr std::array<std::pair<uint32_t, Format>, 20> kBlockTypes{{
    {2, Format::kQ40},     {3, Format::kQ41},    {6, Format::kQ50},     {7, Format::kQ51},   {8, Format::kQ80},
    {10, Format::kQ2K},    {11, Format::kQ3K},   {12, Format::kQ4K},    {13, Format::kQ5K},  {14, Format::kQ6K},
    {16, Format::kIq2Xxs}, {17, Format::kIq2Xs}, {18, Format::kIq3Xxs}, {19, Format::kIq1S}, {20, Format::kIq4Nl},
    {21, Format::kIq3S},   {22, Format::kIq2S},  {23, Format::kIq4Xs},  {29, Format::kIq1M}, {39, Format::kMxfp4},
}};

struct TensorType {
  std::string name;
  uint64_t unit_bytes = 0;  // 0 if it is not read
  uint64_t unit_elements = 1;
};

TensorType tensor_type(uint32_t id) {
  for (const auto& [known, format] : kBlockTypes) {
    const Geometry geometry = geometry_of(format);
    if (known != id) continue;
    return {name_of(format), static_cast<uint64_t>(geometry.lead_bytes + geometry.body_bytes),
            static_cast<uint64_t>(geometry.unit_columns)};
  }
  static const std::map<uint32_t, TensorType> kOthers{
      {0, {"F32", 4}}, {1, {"F16", 2}}, {26, {"I32", 4}},     {27, {"I64", 8}}, {30, {"BF16", 2}},
      {9, {"Q8_1"}},   {15, {"Q8_K"}},  {24, {"GGUF I8"}},    {25, {"I16"}},    {28, {"F64"}},
      {34, {"TQ1_0"}}, {35, {"TQ2_0"}}, {40, {"GGUF NVFP4"}}, {41, {"Q1_0"}},   {42, {"Q2_0"}}};
  if (const auto other = kOthers.find(id); other != kOthers.end()) return other->second;
  constexpr uint32_t kFirstOfFork = 97;
  return {fmt::format("GGUF type {}{}", id, id >= kFirstOfFork ? " (one of ik_llama.cpp's own)" : "")};
}

class HeaderReader {
 public:
  explicit HeaderReader(const ByteSource& file) : file_(file), size_(file.size()) {}

  [[noreturn]] void refuse(std::string_view problem) const {
    fail("{} is damaged: {}; download it again", file_.name(), problem);
  }
  [[nodiscard]] uint64_t position() const { return position_; }

  template <class T>
  T number() {
    return load_as<T>(take(sizeof(T)).data());
  }
  std::string text() { return std::string(take(number<uint64_t>())); }

  uint64_t count() {
    const auto count = number<uint64_t>();
    if (count > kMaxValues - values_) refuse(fmt::format("its header announces more than {} values", kMaxValues));
    values_ += count;
    return count;
  }

  Json value() {
    constexpr uint32_t kArray = 9;
    const auto type = number<uint32_t>();
    if (type != kArray) return single(type);
    const auto element_type = number<uint32_t>();
    Json array = Json::array();
    for (uint64_t left = count(); left > 0; --left) array.push_back(single(element_type));
    return array;
  }

  // Valid until the next call.
  std::string_view take(uint64_t bytes) {
    constexpr uint64_t kPieceBytes = uint64_t{1} << 20;
    if (bytes > size_ - position_) refuse(fmt::format("it ends within its header, after {} bytes", size_));
    if (position_ + bytes > kMaxHeaderBytes) refuse(fmt::format("its header passes {} bytes", kMaxHeaderBytes));
    if (position_ + bytes > piece_start_ + piece_.size()) {
      piece_start_ = position_;
      // Pieces double, as each may be a request to the hub.
      piece_ = file_.read_text(position_, std::min(std::max({bytes, kPieceBytes, position_}), size_ - position_));
    }
    position_ += bytes;
    return std::string_view(piece_).substr(position_ - bytes - piece_start_, bytes);
  }

 private:
  // As in config.json, a value that is not finite troubles only a reader who wants a number from it.
  static Json real(double value) { return std::isfinite(value) ? Json(value) : Json(std::to_string(value)); }

  Json single(uint32_t type) {
    switch (type) {
      case 0:
        return number<uint8_t>();
      case 1:
        return number<int8_t>();
      case 2:
        return number<uint16_t>();
      case 3:
        return number<int16_t>();
      case 4:
        return number<uint32_t>();
      case 5:
        return number<int32_t>();
      case 6:
        return real(number<float>());
      case 7:
        return number<uint8_t>() != 0;
      case 8:
        return text();
      case 10:
        return number<uint64_t>();
      case 11:
        return number<int64_t>();
      case 12:
        return real(number<double>());
      default:
        refuse(fmt::format("a value has type {}, which is unknown or a nested array", type));
    }
  }

  const ByteSource& file_;
  uint64_t size_;
  uint64_t position_ = 0;
  uint64_t values_ = 0;
  uint64_t piece_start_ = 0;
  std::string piece_;
};

// Its offset still counts from the start of the data.
StoredTensor read_tensor(HeaderReader& reader, const ByteSource& file) {
  TensorInfo info{.name = reader.text(), .file = file.name()};
  const auto refuse = [&](std::string_view problem) {
    reader.refuse(fmt::format("tensor {:.200} {}", info.name, problem));
  };
  const auto dimensions = reader.number<uint32_t>();
  if (dimensions < 1 || dimensions > kMaxGgufDimensions) refuse(fmt::format("has {} dimensions", dimensions));
  uint64_t elements = 1;
  for (uint32_t i = 0; i < dimensions; ++i) {
    const auto extent = reader.number<uint64_t>();
    if (extent == 0 || extent > kMaxElements / elements) refuse("is empty or too large");
    elements *= extent;
    info.shape.insert(info.shape.begin(), static_cast<int64_t>(extent));
  }
  TensorType type = tensor_type(reader.number<uint32_t>());
  if (info.shape.back() % type.unit_elements != 0) refuse("has rows that are no whole blocks of " + type.name);
  info.dtype = std::move(type.name);
  return {std::move(info), reader.number<uint64_t>(), elements / type.unit_elements * type.unit_bytes};
}

}  // namespace

std::vector<StoredTensor> read_gguf_header(const ByteSource& file, Json& metadata) {
  const std::string start = file.read_text(0, std::min<uint64_t>(file.size(), 64));
  refuse_lfs_pointer(start, file.name());
  if (!start.starts_with("GGUF")) {
    fail("{} does not start as a GGUF file does; download it again", file.name());
  }
  HeaderReader reader(file);
  reader.take(4);
  if (const auto version = reader.number<uint32_t>(); version != 2 && version != 3) {
    fail("{} has GGUF version {}, and only little-endian 2 and 3 are read; convert it again", file.name(), version);
  }
  const uint64_t tensor_count = reader.count();
  for (uint64_t left = reader.count(); left > 0; --left) {
    const std::string key = reader.text();
    if (!metadata.emplace(key, reader.value()).second) reader.refuse(fmt::format("it has {:.200} twice", key));
  }
  std::vector<StoredTensor> tensors;
  while (tensors.size() < tensor_count) tensors.push_back(read_tensor(reader, file));

  const Json alignment = metadata.value("general.alignment", Json(32U));
  if (!alignment.is_number_integer() || alignment > INT32_MAX || !std::has_single_bit(alignment.get<uint32_t>())) {
    reader.refuse("general.alignment is no power of two");
  }
  const auto data_start = round_up<uint64_t>(reader.position(), alignment.get<uint32_t>());
  const uint64_t data_bytes = file.size() - std::min(file.size(), data_start);
  for (StoredTensor& tensor : tensors) {
    if (tensor.offset > data_bytes || tensor.bytes > data_bytes - tensor.offset) {
      fail("{} has {} bytes, too few for its tensor {:.200}; finish the download", file.name(), file.size(),
           tensor.info.name);
    }
    tensor.offset += data_start;
  }
  return tensors;
}

std::optional<Format> ggml_block_format(std::string_view dtype) {
  for (const auto& [id, format] : kBlockTypes) {
    if (dtype == name_of(format)) return format;
  }
  return std::nullopt;
}

}  // namespace tandem
