#pragma once

#include <vector>

#include "backend/backend.h"

namespace tandem {

// Matrices that read the same input, one below the other. Neighbours of one format are one Matrix, and so one product.
class Linear {
 public:
  Linear() = default;
  explicit Linear(std::vector<const Matrix*> runs) : runs_(std::move(runs)) {
    for (const Matrix* run : runs_) rows_ += run->rows;
  }

  [[nodiscard]] int rows() const { return rows_; }

  void operator()(Backend& backend, const LinearInput& x, Rows out) const {
    int first = 0;
    for (const Matrix* run : runs_) {
      backend.linear(*run, x, out.columns(first, run->rows));
      first += run->rows;
    }
  }

 private:
  std::vector<const Matrix*> runs_;
  int rows_ = 0;
};

}  // namespace tandem
