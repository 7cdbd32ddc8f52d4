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

}  // namespace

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
  const std::string& dtype = find_present(checkpoint_, published).dtype;
  const std::optional<Format> blocks = ggml_block_format(dtype);
  const TensorInfo& tensor =
      find_tensor(checkpoint_, published, {"BF16", "F16", "F32", blocks ? name_of(*blocks) : ""});
  return add_array<float>(
      count, [this, &tensor, blocks, count, derive = std::move(derive)](ReadBuffer& buffer, float* out) {
        std::vector<float> values(element_count(tensor));
        if (blocks) {
          read_floats(whole_tensor(checkpoint_, tensor), buffer, values.data());
        } else {
          read_as_floats(checkpoint_, tensor, 0, values, buffer.raw);
        }
        if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); }))
          fail("{}: tensor {} holds NaN or infinity; download the file again", tensor.file, tensor.name);
        for (size_t index = 0; index < count; ++index) out[index] = derive(values, static_cast<int>(index));
      });
}

DeviceArray<const float> DenseWeights::norm(const std::string& module, int width, const char* dtype, float factor) {
  const float offset = zero_centred_norms_ ? 1 : 0;
  return derived({module + ".weight", dtype, {width}, TensorSpec::Fill::kPositive, zero_centred_norms_ ? 0.1F : 1},
                 width, [=](auto weights, int index) { return (offset + weights[index]) * factor; });
}

DeviceArray<const int32_t> DenseWeights::ids(const std::string& name, int rows, int columns, int bound) {
  const TensorInfo& tensor = find_tensor(
      checkpoint_, {name, "I64", {rows, columns}, TensorSpec::Fill::kDistinctIds, static_cast<float>(bound)}, {"I32"});
  return add_array<int32_t>(element_count(tensor), [this, &tensor, bound](auto& buffer, int32_t* out) {
    const auto keep = [&](int64_t id) {
      if (id < 0 || id >= bound) {
        fail("{}: tensor {} holds {}, outside 0 to {}; download the file again", tensor.file, tensor.name, id,
             bound - 1);
      }
      *out++ = static_cast<int32_t>(id);
    };
    if (tensor.dtype == "I64") {
      for_each_element<int64_t>(checkpoint_, tensor, buffer, keep);
    } else {
      for_each_element<int32_t>(checkpoint_, tensor, buffer, keep);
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
