#include "weights/dense_weights.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "checkpoint/gguf/header.h"

namespace tandem {
namespace {

constexpr size_t kJobBytes = size_t{8} << 20;

size_t element_count(const auto& tensor) {
  return std::reduce(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies{});
}

template <class Stored, class Use>
void for_each_element(const Checkpoint& checkpoint, const TensorInfo& tensor, ReadBuffer& buffer, const Use& use) {
  const std::span<std::byte> bytes = ReadBuffer::room(buffer.raw, element_count(tensor) * sizeof(Stored));
  checkpoint.read(tensor, 0, bytes);
  for (size_t i = 0; i < bytes.size(); i += sizeof(Stored)) use(load_as<Stored>(&bytes[i]));
}

void append_floats(const Checkpoint& checkpoint, const TensorInfo& tensor, ReadBuffer& buffer,
                   std::vector<float>& values) {
  values.resize(values.size() + element_count(tensor));
  const std::span own = std::span(values).last(element_count(tensor));
  if (ggml_block_format(tensor.dtype)) {
    read_floats(whole_tensor(checkpoint, tensor), buffer, own.data());
  } else {
    read_as_floats(checkpoint, tensor, 0, own, buffer.raw);
  }
  if (!std::ranges::all_of(own, [](float value) { return std::isfinite(value); }))
    fail("{}: tensor {} holds NaN or infinity; download the file again", tensor.file, tensor.name);
}

}  // namespace

std::vector<MatrixSource> DenseWeights::find_each(const std::vector<Part>& parts, const std::string& joined,
                                                  int columns, const Storage& published) {
  int rows = 0;
  for (const Part& part : parts) rows += part.rows;
  const bool are_joined = checkpoint_->contains(joined + ".weight");
  std::vector<MatrixSource> sources;
  for (int first = 0; const Part& part : parts) {
    sources.push_back(are_joined ? find({joined, rows}, columns, published).part(first, part.rows)
                                 : find(part, columns, published));
    first += part.rows;
  }
  return sources;
}

const Matrix& DenseWeights::stack(std::span<const MatrixSource> sources) {
  Matrix& whole = matrices_.emplace_back(sources.front().shape(0, 0, sources.front().columns));
  for (const MatrixSource& source : sources) {
    ensure(whole.rows % kPanelRows == 0 && source.shape().has_panels_like(whole),
           "stacked matrices are whole, like panels");
    whole.rows += source.rows;
  }
  size_t offset = matrix_offsets_.emplace_back(layout_.add(whole.bytes()));

  const int job_rows =
      static_cast<int>(std::max<size_t>(1, kJobBytes / (size_t{whole.panel_bytes} * 8)) * 8 * kPanelRows);
  for (const MatrixSource& source : sources) {
    for (int first = 0; first < source.rows; first += job_rows) {
      const Matrix piece = source.shape(std::min(job_rows, source.rows - first), 0, source.columns);
      pieces_.push_back({offset, piece.bytes(), [=](ReadBuffer& buffer, std::byte* destination) {
                           read_packed(source, first, 0, piece, buffer, destination);
                         }});
      offset += piece.bytes();
    }
  }
  return whole;
}

Linear DenseWeights::linear(std::span<const MatrixSource> sources) {
  std::vector<const Matrix*> runs;
  while (!sources.empty()) {
    size_t count = 1;
    while (count < sources.size() && sources[count].shape().has_panels_like(sources[0].shape())) ++count;
    runs.push_back(&stack(sources.first(count)));
    sources = sources.subspan(count);
  }
  return Linear(std::move(runs));
}

Linear DenseWeights::linear(const std::vector<Part>& parts, int columns, const Storage& published) {
  std::vector<MatrixSource> sources;
  sources.reserve(parts.size());
  for (const Part& part : parts) sources.push_back(find(part, columns, published));
  return linear(sources);
}

DeviceArray<const float> DenseWeights::floats(const TensorSpec& published) {
  return derived(published, element_count(published), [](auto values, int index) { return values[index]; });
}

DeviceArray<const float> DenseWeights::derived(const TensorSpec& published, size_t count, Derive derive) {
  return derived_from_all({&published, 1}, count, std::move(derive));
}

DeviceArray<const float> DenseWeights::derived_from_all(std::span<const TensorSpec> published, size_t count,
                                                        Derive derive) {
  std::vector<const TensorInfo*> tensors;
  for (const TensorSpec& spec : published) {
    const std::optional<Format> blocks = ggml_block_format(find_present(*checkpoint_, spec).dtype);
    tensors.push_back(&find_tensor(*checkpoint_, spec, {"BF16", "F16", "F32", blocks ? name_of(*blocks) : ""}));
  }
  return add_array<float>(
      count, [&file = *checkpoint_, tensors, count, derive = std::move(derive)](ReadBuffer& buffer, float* out) {
        std::vector<float> values;
        for (const TensorInfo* tensor : tensors) append_floats(file, *tensor, buffer, values);
        for (size_t index = 0; index < count; ++index) out[index] = derive(values, static_cast<int>(index));
      });
}

DeviceArray<const float> DenseWeights::conv_taps(const std::vector<std::string>& modules, int channels_each, int taps,
                                                 int channels, std::function<int(int channel)> source_of) {
  std::vector<TensorSpec> published;
  published.reserve(modules.size());
  for (const std::string& module : modules)
    published.push_back({module + ".weight", "BF16", {channels_each, 1, taps}, TensorSpec::Fill::kCentred, 0.5F});
  return derived_from_all(published, static_cast<size_t>(taps) * channels,
                          [=, source_of = std::move(source_of)](auto values, int index) {
                            return values[(source_of(index % channels) + 1) * taps - 1 - index / channels];
                          });
}

DeviceArray<const float> DenseWeights::norm(const std::string& module, int width, const char* dtype, float factor) {
  const float offset = zero_centred_norms_ ? 1 : 0;
  return derived({module + ".weight", dtype, {width}, TensorSpec::Fill::kPositive, zero_centred_norms_ ? 0.1F : 1},
                 width, [=](auto weights, int index) { return (offset + weights[index]) * factor; });
}

DeviceArray<const int32_t> DenseWeights::ids(const std::string& name, int rows, int columns, int bound) {
  const TensorInfo& tensor = find_tensor(
      *checkpoint_, {name, "I64", {rows, columns}, TensorSpec::Fill::kDistinctIds, static_cast<float>(bound)}, {"I32"});
  return add_array<int32_t>(element_count(tensor), [&file = *checkpoint_, &tensor, bound](auto& buffer, int32_t* out) {
    const auto keep = [&](int64_t id) {
      if (id < 0 || id >= bound) {
        fail("{}: tensor {} holds {}, outside 0 to {}; download the file again", tensor.file, tensor.name, id,
             bound - 1);
      }
      *out++ = static_cast<int32_t>(id);
    };
    if (tensor.dtype == "I64") {
      for_each_element<int64_t>(file, tensor, buffer, keep);
    } else {
      for_each_element<int32_t>(file, tensor, buffer, keep);
    }
  });
}

void DenseWeights::allocate(Backend& backend) {
  memory_ = backend.allocate(bytes());
  for (size_t i = 0; i < matrices_.size(); ++i) matrices_[i].data = memory_.get() + matrix_offsets_[i];
}

void DenseWeights::add_load_jobs(Backend& backend, std::vector<LoadJob>& jobs) const {
  for (const Piece& piece : pieces_) {
    jobs.push_back({piece.bytes, [this, &backend, &piece](ReadBuffer& buffer) {
                      backend.fill(memory_.get() + piece.offset, piece.bytes,
                                   [&](std::byte* destination) { piece.produce(buffer, destination); });
                    }});
  }
}

}  // namespace tandem
