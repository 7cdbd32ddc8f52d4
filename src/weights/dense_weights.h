#pragma once

#include <algorithm>
#include <deque>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "weights/linear.h"
#include "weights/load_jobs.h"
#include "weights/published.h"

namespace tandem {

// Values in the back end's memory, once that is allocated.
template <class T>
class DeviceArray {
 public:
  DeviceArray() = default;
  DeviceArray(const Buffer& memory, size_t offset) : memory_(&memory), offset_(offset) {}

  // Null for an array that the model does not have.
  [[nodiscard]] T* get() const { return memory_ != nullptr ? reinterpret_cast<T*>(memory_->get() + offset_) : nullptr; }
  [[nodiscard]] DeviceArray from(int index) const { return {*memory_, offset_ + index * sizeof(T)}; }

 private:
  const Buffer* memory_ = nullptr;
  size_t offset_ = 0;
};

// Every weight but the routed experts. Layers declare what they need, which checks it against the headers. Only then
// is memory planned, allocated and filled.
class DenseWeights {
 public:
  struct Part {
    std::string module;
    int rows = 0;
    float gain = 1;  // of dummy weights
  };

  explicit DenseWeights(Checkpoint& checkpoint) : checkpoint_(&checkpoint) {}

  [[nodiscard]] Checkpoint& checkpoint() const { return *checkpoint_; }
  // For later declarations.
  void use_checkpoint(Checkpoint& checkpoint) { checkpoint_ = &checkpoint; }
  MatrixSource find(const Part& part, int columns, const Storage& published) {
    return find_matrix(*checkpoint_, part.module, part.rows, columns, published, part.gain);
  }

  // The same for several, which a converter may have put one below the other in the matrix `joined`.
  std::vector<MatrixSource> find_each(const std::vector<Part>& parts, const std::string& joined, int columns,
                                      const Storage& published);

  // The sources one below the other. They are of one format. The reference stays valid.
  const Matrix& stack(std::span<const MatrixSource> sources);
  const Matrix& matrix(const MatrixSource& source) { return stack({&source, 1}); }
  const Matrix& matrix(const Part& part, int columns, const Storage& published) {
    return matrix(find(part, columns, published));
  }
  // The same, for any formats.
  Linear linear(std::span<const MatrixSource> sources);
  Linear linear(const std::vector<Part>& parts, int columns, const Storage& published);

  // Any float type in the file, or any of GGUF's.
  DeviceArray<const float> floats(const TensorSpec& published);
  // `count` values, of which derive(values, index) makes each from those of such a tensor.
  using Derive = std::function<float(std::span<const float> values, int index)>;
  DeviceArray<const float> derived(const TensorSpec& published, size_t count, Derive derive);
  // Depthwise convolutions of `channels_each`, as one CausalConv of `channels` wants them. Its channel i is
  // source_of(i), counted through the modules.
  DeviceArray<const float> conv_taps(const std::vector<std::string>& modules, int channels_each, int taps, int channels,
                                     std::function<int(int channel)> source_of);
  // Times `factor`.
  DeviceArray<const float> norm(const std::string& module, int width, const char* dtype = "BF16", float factor = 1);
  // Makes norm() add 1 to each weight, for a model that stores them centred on zero.
  void use_zero_centred_norms() { zero_centred_norms_ = true; }
  // I64 or I32 in the file, each below `bound`.
  DeviceArray<const int32_t> ids(const std::string& name, int rows, int columns, int bound);
  template <class T>
  DeviceArray<const T> constant(std::vector<T> values) {
    const size_t count = values.size();
    return add_array<T>(count,
                        [values = std::move(values)](auto& /*buffer*/, T* out) { std::ranges::copy(values, out); });
  }

  [[nodiscard]] size_t bytes() const { return layout_.bytes(); }
  [[nodiscard]] const std::deque<Matrix>& matrices() const { return matrices_; }

  void allocate(Backend& backend);
  void add_load_jobs(Backend& backend, std::vector<LoadJob>& jobs) const;

 private:
  struct Piece {
    size_t offset;
    size_t bytes;
    std::function<void(ReadBuffer& buffer, std::byte* destination)> produce;
  };

  // The values of several tensors come one after the other.
  DeviceArray<const float> derived_from_all(std::span<const TensorSpec> published, size_t count, Derive derive);

  template <class T, class Produce>
  DeviceArray<const T> add_array(size_t count, Produce produce) {
    const size_t offset = layout_.add(count * sizeof(T));
    pieces_.push_back(
        {offset, count * sizeof(T), [produce = std::move(produce)](ReadBuffer& buffer, std::byte* destination) {
           produce(buffer, reinterpret_cast<T*>(destination));
         }});
    return {memory_, offset};
  }

  Checkpoint* checkpoint_;
  bool zero_centred_norms_ = false;
  Layout layout_;
  Buffer memory_;
  std::deque<Matrix> matrices_;
  std::vector<size_t> matrix_offsets_;
  std::vector<Piece> pieces_;
};

}  // namespace tandem
