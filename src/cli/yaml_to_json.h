#pragma once

#include <string>

namespace YAML {  // NOLINT(readability-identifier-naming)
class Node;
}

namespace tandem {

// JSON text, with keys in their order. Unquoted scalars become booleans and numbers where they spell one.
// Throws UsageError for what JSON cannot hold, and for aliases that expand without measure.
std::string yaml_to_json(const YAML::Node& node);

}  // namespace tandem
