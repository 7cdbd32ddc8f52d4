// Finds a GGUF's tensors by their published names.

#include <span>

#include "checkpoint/gguf/description.h"

namespace tandem {
namespace {

constexpr GgufName kUsualTensors[] = {
    {"model.embed_tokens", "token_embd"},
    {"model.norm", "output_norm"},
    {"lm_head", "output"},
};

constexpr GgufName kUsualLayerTensors[] = {
    {"input_layernorm", "attn_norm"},
    {"post_attention_layernorm", "ffn_norm"},
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.qkv_proj", "attn_qkv"},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
    {"mlp.shared_experts.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_experts.up_proj", "ffn_up_shexp"},
    {"mlp.shared_experts.down_proj", "ffn_down_shexp"},
    {"mlp.gate", "ffn_gate_inp"},
    {"mlp.gate.e_score_correction_bias", "exp_probs_b.bias"},
    {"enorm", "nextn.enorm"},
    {"hnorm", "nextn.hnorm"},
    {"eh_proj", "nextn.eh_proj"},
    {"shared_head.norm", "nextn.shared_head_norm"},
};

void add_gguf_names(std::span<const GgufName> table, std::string_view published, const std::string& prefix,
                    std::vector<std::string>& names) {
  for (const std::string_view suffix : {"", ".weight", ".bias"}) {
    if (!published.ends_with(suffix)) continue;
    for (const GgufName& entry : table) {
      if (published.substr(0, published.size() - suffix.size()) == entry.published)
        names.push_back(std::string(prefix).append(entry.gguf).append(suffix));
    }
  }
}

// Every name that the tensor may have, the family's own first.
std::vector<std::string> gguf_names_of(std::string_view published, const GgufDescription& description) {
  std::vector<std::string> names;
  for (const std::string_view layers : {"model.layers.", "layers."}) {
    if (!published.starts_with(layers)) continue;
    const size_t rest = published.find('.', layers.size()) + 1;
    const std::string block = "blk." + std::string(published.substr(layers.size(), rest - layers.size()));
    add_gguf_names(description.layer_tensors, published.substr(rest), block, names);
    add_gguf_names(kUsualLayerTensors, published.substr(rest), block, names);
    return names;
  }
  add_gguf_names(description.tensors, published, "", names);
  add_gguf_names(kUsualTensors, published, "", names);
  return names;
}

class PublishedNames final : public Checkpoint {
 public:
  PublishedNames(Checkpoint& gguf, const GgufDescription& description) : gguf_(gguf), description_(description) {}

  [[nodiscard]] std::string stored_name(const std::string& published) const override {
    const std::vector<std::string> names = gguf_names_of(published, description_);
    for (const std::string& name : names) {
      if (gguf_.contains(name)) return name;
    }
    return names.empty() ? published : names.front();
  }
  const TensorInfo* find(const TensorSpec& published) override {
    TensorSpec stored = published;
    stored.name = stored_name(published.name);
    return gguf_.find(stored);
  }
  [[nodiscard]] bool contains(const std::string& name) const override { return gguf_.contains(stored_name(name)); }

  [[nodiscard]] Container container() const override { return gguf_.container(); }
  [[nodiscard]] std::vector<std::string> unused() const override { return gguf_.unused(); }
  void read(const TensorInfo& tensor, uint64_t offset, std::span<std::byte> destination) const override {
    gguf_.read(tensor, offset, destination);
  }
  void require_unchanged() const override { gguf_.require_unchanged(); }
  [[nodiscard]] std::string location() const override { return gguf_.location(); }

 private:
  Checkpoint& gguf_;
  const GgufDescription& description_;
};

}  // namespace

std::unique_ptr<Checkpoint> with_published_names(Checkpoint& gguf, const GgufDescription& description) {
  return std::make_unique<PublishedNames>(gguf, description);
}

}  // namespace tandem
