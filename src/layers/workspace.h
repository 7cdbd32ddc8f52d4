#pragma once

#include <map>
#include <string>

#include "backend/backend.h"

namespace tandem {

// Buffers for a step's activations. Layers that ask for the same name share one.
class Workspace {
  struct Region {
    int stride = 0;
    float* data = nullptr;
  };

 public:
  class Activation {
   public:
    Activation() = default;
    Activation(const Region& region, int width) : region_(&region), width_(width) {}

    [[nodiscard]] Rows operator()(const Step& step) const {
      return {region_->data, step.count, width_, region_->stride};
    }
    // As a dense array of another type, in the same number of bytes.
    template <class T>
    [[nodiscard]] T* as() const {
      return reinterpret_cast<T*>(region_->data);
    }

   private:
    const Region* region_ = nullptr;
    int width_ = 0;
  };

  // `width` floats for each token.
  Activation declare(const std::string& name, int width);

  [[nodiscard]] int widest() const;
  [[nodiscard]] size_t bytes(int tokens) const;
  void allocate(Backend& backend, int tokens);

 private:
  std::map<std::string, Region> regions_;
  Buffer memory_;
};

using Activation = Workspace::Activation;

}  // namespace tandem
