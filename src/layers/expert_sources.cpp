#include "layers/expert_sources.h"

#include <fmt/core.h>

#include "weights/converted.h"

namespace tandem {
namespace {

using FindExpert = std::function<ExpertSource(int expert)>;

FindExpert one_by_one(Checkpoint& checkpoint, const ExpertNames& names, const MlpSpec& spec) {
  return [&](int expert) {
    const auto find = [&](const char* name, int rows, int columns) {
      return find_matrix(checkpoint, fmt::format("{}{}.{}", names.prefix, expert, name), rows, columns, spec.storage);
    };
    return ExpertSource{find(spec.gate, spec.width, spec.hidden), find(spec.up, spec.width, spec.hidden),
                        find(spec.down, spec.hidden, spec.width)};
  };
}

// `up` is empty if its rows follow gate's in one tensor.
FindExpert stacked(Checkpoint& checkpoint, const std::string& gate, const std::string& up, const std::string& down,
                   int count, const MlpSpec& spec) {
  const int stride = up.empty() ? 2 * spec.width : spec.width;
  const MatrixSource gates = find_stacked_matrices(checkpoint, gate, count, stride, spec.hidden);
  const MatrixSource ups = up.empty() ? gates.part(spec.width, gates.rows - spec.width)
                                      : find_stacked_matrices(checkpoint, up, count, stride, spec.hidden);
  const MatrixSource downs = find_stacked_matrices(checkpoint, down, count, spec.hidden, spec.width);
  return [=](int expert) {
    return ExpertSource{gates.part(expert * stride, spec.width), ups.part(expert * stride, spec.width),
                        downs.part(expert * spec.hidden, spec.hidden)};
  };
}

FindExpert converted(Checkpoint& checkpoint, int layer, const MlpSpec& spec, int dummy_bits) {
  return [&checkpoint, &spec, layer, dummy_bits](int expert) {
    const auto find = [&](const char* name, int rows, int columns, Cut cut) {
      return find_converted_matrix(checkpoint, fmt::format("blk.{}.ffn_{}_exps.{}", layer, name, expert), rows, columns,
                                   cut, dummy_bits);
    };
    return ExpertSource{find("gate", spec.width, spec.hidden, Cut::kRows),
                        find("up", spec.width, spec.hidden, Cut::kRows),
                        find("down", spec.hidden, spec.width, Cut::kColumns)};
  };
}

FindExpert choose_finder(ModelParts& parts, const ExpertNames& names, int count, const MlpSpec& spec) {
  Checkpoint& checkpoint = *parts.expert_checkpoint;
  if (checkpoint.container() == Container::kConverted || parts.dummy_converted_bits != 0) {
    return converted(checkpoint, names.layer, spec, parts.dummy_converted_bits);
  }
  if (checkpoint.container() == Container::kGguf) {
    const auto name = [&](const char* projection) {
      return fmt::format("blk.{}.ffn_{}_exps", names.layer, projection);
    };
    const bool fused = checkpoint.contains(name("gate_up") + ".weight");
    return stacked(checkpoint, name(fused ? "gate_up" : "gate"), fused ? "" : name("up"), name("down"), count, spec);
  }
  if (checkpoint.contains(names.prefix + "gate_up_proj"))  // as transformers 5 holds them
    return stacked(checkpoint, names.prefix + "gate_up_proj", "", names.prefix + "down_proj", count, spec);
  if (names.stacked_gate_up == nullptr) return one_by_one(checkpoint, names, spec);
  return stacked(checkpoint, names.prefix + names.stacked_gate_up, "", names.prefix + names.stacked_down, count, spec);
}

}  // namespace

ExpertLayer find_experts(ModelParts& parts, const ExpertNames& names, int count, const MlpSpec& spec) {
  const FindExpert find = choose_finder(parts, names, count, spec);
  ExpertLayer layer{.prefix = names.prefix, .swiglu_limit = spec.swiglu_limit};
  for (int expert = 0; expert < count; ++expert) layer.experts.push_back(find(expert));
  return layer;
}

}  // namespace tandem
