#pragma once

#include "engine/startup/declared_model.h"

namespace tandem {

// Makes the first `bytes` of each tensor whose name starts with `prefix` read as zeros. The files are not touched.
// `found` is set once the model asks for such a tensor.
void plant_fault(ModelSources& sources, const std::string& prefix, uint64_t bytes, bool& found);

}  // namespace tandem
