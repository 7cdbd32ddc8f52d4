#include "weights/dense_weights.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"

namespace tandem {
namespace {

constexpr size_t kJobBytes = size_t{8} << 20;

size_t element_count(const TensorInfo& tensor) {
  return std::reduce(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies{});
}

template <class Stored, class Use>
void for_each_element(const Checkpoint& checkpoint, const TensorInfo& tensor, std::vector<std::byte>& buffer,
                      const Use& use) {
  const size_t count = element_count(tensor);
  buffer.resize(std::max(buffer.size(), count * sizeof(Stored)));
  checkpoint.read(tensor, 0, {buffer.data(), count * sizeof(Stored)});
  for (size_t i = 0; i < count; ++i) use(load_as<Stored>(&buffer[i * sizeof(Stored)]));
}

}  // namespace

const Matrix& DenseWeights::matrix(const std::vector<Part>& parts, int columns, const Storage& published) {
  std::vector<MatrixSource> sources;
  int rows = 0;
  for (const Part& part : parts) {
    ensure(rows % kPanelRows == 0, "stacked matrices are whole panels");
    sources.push_back(find_matrix(checkpoint_, part.module, part.rows, columns, published, part.gain));
    require_same_format(sources.back(), sources.front());
    rows += part.rows;
  }
  const Matrix& whole = matrices_.emplace_back(Matrix::shaped(sources.front().format, rows, columns));
  size_t offset = matrix_offsets_.emplace_back(layout_.add(whole.bytes()));

  const int job_rows = static_cast<int>(std::max<size_t>(1, kJobBytes / (whole.panel_bytes * 8)) * 8 * kPanelRows);
  for (const MatrixSource& source : sources) {
    for (int first = 0; first < source.rows; first += job_rows) {
      const Matrix piece = Matrix::shaped(source.format, std::min(job_rows, source.rows - first), columns);
      pieces_.push_back({offset, piece.bytes(), [=](std::vector<std::byte>& buffer, std::byte* destination) {
                           read_packed(source, first, 0, piece, buffer, destination);
                         }});
      offset += piece.bytes();
    }
  }
  return whole;
}

DeviceArray<const float> DenseWeights::floats(const TensorSpec& published, float factor) {
  const TensorInfo& tensor = find_tensor(checkpoint_, published, {"BF16", "F32"});
  return add_array<float>(element_count(tensor), [this, &tensor, factor](auto& buffer, float* out) {
    const auto keep = [&](float value) {
      if (!std::isfinite(value)) {
        fail("{}: tensor {} holds NaN or infinity; download the file again", tensor.file, tensor.name);
      }
      *out++ = value * factor;
    };
    if (tensor.dtype == "F32") {
      for_each_element<float>(checkpoint_, tensor, buffer, keep);
    } else {
      for_each_element<Bf16>(checkpoint_, tensor, buffer, [&](Bf16 value) { keep(to_float(value)); });
    }
  });
}

DeviceArray<const float> DenseWeights::norm(const std::string& module, int width, float factor) {
  return floats({module + ".weight", "BF16", {width}, TensorSpec::Fill::kPositive}, factor);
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
    jobs.push_back({piece.bytes, [this, &backend, &piece](std::vector<std::byte>& buffer) {
                      backend.fill(memory_.get() + piece.offset, piece.bytes,
                                   [&](std::byte* destination) { piece.produce(buffer, destination); });
                    }});
  }
}

}  // namespace tandem
