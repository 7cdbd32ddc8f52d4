#include "checkpoint/safetensors/header.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "checkpoint/layer_names.h"

namespace tandem {
namespace {

using Json = nlohmann::json;

constexpr uint64_t kMaxJsonBytes = 100'000'000;  // the limit of the format's reference reader
constexpr size_t kMaxDimensions = 16;
constexpr uint64_t kLengthBytes = 8;

// Zero for an unknown dtype.
int dtype_bits(std::string_view dtype) {
  static const std::map<std::string_view, int> kBits{
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},        {"U8", 8},          {"I8", 8},
      {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"U16", 16},
      {"I16", 16},    {"F16", 16},    {"BF16", 16},   {"U32", 32},        {"I32", 32},        {"F32", 32},
      {"U64", 64},    {"I64", 64},    {"F64", 64},    {"C64", 64}};
  const auto found = kBits.find(dtype);
  return found == kBits.end() ? 0 : found->second;
}

[[noreturn]] void refuse_damaged(const ByteSource& file, std::string_view problem) {
  fail("{} is damaged: {}; download it again", file.name(), problem);
}

void require_bytes(const ByteSource& file, uint64_t needed) {
  if (file.size() < needed) {
    fail("{} is cut short: it needs {} bytes and has {}; download it again", file.name(), needed, file.size());
  }
}

std::string read_header_text(const ByteSource& file) {
  const std::string start = file.read_text(0, std::min<uint64_t>(file.size(), 32));
  refuse_lfs_pointer(start, file.name());
  require_bytes(file, kLengthBytes + 1);
  if (start[kLengthBytes] != '{') fail("{} is not a safetensors file; download it again", file.name());
  uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length > kMaxJsonBytes) {
    refuse_damaged(file, fmt::format("its header claims {} bytes, over the limit of {}", length, kMaxJsonBytes));
  }
  require_bytes(file, kLengthBytes + length);
  return file.read_text(kLengthBytes, length);
}

bool is_count(const Json& value) {
  return value.is_number_unsigned() && value.get<uint64_t>() <= std::numeric_limits<int64_t>::max();
}

const Json& field(const Json& object, std::string_view key) {
  static const Json kAbsent;
  const auto found = object.find(key);
  return found == object.end() ? kAbsent : *found;
}

StoredTensor parse_tensor(const ByteSource& file, const std::string& name, const Json& entry, uint64_t data_start) {
  const auto refuse = [&](std::string_view key, const Json& value) {
    refuse_damaged(file, fmt::format("tensor {:.200} has {} {}", name, key, json_excerpt(value)));
  };
  const Json& dtype = field(entry, "dtype");
  const Json& shape = field(entry, "shape");
  const Json& offsets = field(entry, "data_offsets");

  uint64_t bits = dtype.is_string() ? dtype_bits(dtype.get_ref<const std::string&>()) : 0;
  if (bits == 0) refuse("the unknown dtype", dtype);
  if (!shape.is_array() || shape.size() > kMaxDimensions) refuse("the impossible shape", shape);
  for (const Json& extent : shape) {
    if (!is_count(extent) || __builtin_mul_overflow(bits, extent.get<uint64_t>(), &bits)) {
      refuse("the impossible shape", shape);
    }
  }
  if (bits % 8 != 0) refuse("a fraction of a byte in its shape", shape);
  if (!offsets.is_array() || offsets.size() != 2 || !is_count(offsets[0]) || !is_count(offsets[1]) ||
      offsets[1] < offsets[0]) {
    refuse("the impossible data_offsets", offsets);
  }

  const auto begin = offsets[0].get<uint64_t>();
  const uint64_t bytes = offsets[1].get<uint64_t>() - begin;
  StoredTensor tensor{
      {name, dtype.get<std::string>(), shape.get<std::vector<int64_t>>(), file.name()}, data_start + begin, bytes};
  if (bytes != bits / 8) {
    refuse_damaged(file, fmt::format("tensor {:.200}, {} {}, needs {} bytes and is given {}", name, tensor.info.dtype,
                                     json_excerpt(shape), bits / 8, bytes));
  }
  return tensor;
}

// A name that the header repeats shows up here too, as a gap where its first entry lay.
void check_tiling(const ByteSource& file, std::vector<StoredTensor>& tensors, uint64_t data_start) {
  std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) { return std::pair(tensor.offset, tensor.bytes); });
  uint64_t end = data_start;
  std::string_view previous;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.offset < end) {
      refuse_damaged(file, fmt::format("tensors {:.200} and {:.200} overlap", previous, tensor.info.name));
    }
    if (tensor.offset > end) {
      refuse_damaged(
          file, fmt::format("the {} bytes before {:.200} belong to no tensor", tensor.offset - end, tensor.info.name));
    }
    end += tensor.bytes;
    previous = tensor.info.name;
  }
  require_bytes(file, end);
  if (file.size() > end) refuse_damaged(file, fmt::format("it should have {} bytes and has {}", end, file.size()));
}

}  // namespace

std::vector<StoredTensor> read_safetensors_header(const ByteSource& file) {
  const std::string text = read_header_text(file);
  const uint64_t data_start = kLengthBytes + text.size();
  const Json header = parse_json_object(text, "the header of " + file.name());
  std::vector<StoredTensor> tensors;
  tensors.reserve(header.size());
  for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
    if (name != "__metadata__") tensors.push_back(parse_tensor(file, name, entry, data_start));
  }
  check_tiling(file, tensors, data_start);
  for (StoredTensor& tensor : tensors) tensor.info.name = text_model_name(tensor.info.name);
  return tensors;
}

bool holds_converted_experts(const std::vector<StoredTensor>& tensors) {
  return std::ranges::any_of(
      tensors, [](const StoredTensor& tensor) { return tensor.info.name.find(".numa.") != std::string::npos; });
}

std::map<std::string, std::vector<std::string>> read_safetensors_index(const std::filesystem::path& index) {
  const Json content = parse_json_object(read_small_file(index, kMaxJsonBytes), index.string());
  const Json& weight_map = field(content, "weight_map");
  if (!weight_map.is_object() || weight_map.empty()) {
    fail("{} lists no tensors under weight_map; download it again", index.string());
  }
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [name, shard] : weight_map.get_ref<const Json::object_t&>()) {
    if (!shard.is_string() || !is_plain_name(shard.get_ref<const std::string&>())) {
      fail("{} puts tensor {:.200} in {}; a shard must lie beside the index, named with letters, digits and . - _ only",
           index.string(), name, json_excerpt(shard));
    }
    shards[shard.get_ref<const std::string&>()].push_back(text_model_name(name));
  }
  return shards;
}

}  // namespace tandem
