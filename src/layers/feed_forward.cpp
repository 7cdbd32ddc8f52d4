#include "layers/feed_forward.h"

#include <utility>

namespace tandem {

Mlp::Mlp(ModelParts& parts, const std::string& prefix, const MlpSpec& spec)
    : swiglu_limit_(spec.swiglu_limit),
      gate_up_(parts.weights.linear({{prefix + spec.gate, spec.width}, {prefix + spec.up, spec.width}}, spec.hidden,
                                    spec.storage)),
      down_(parts.weights.matrix({prefix + spec.down, spec.hidden}, spec.width, spec.storage)),
      projected_(parts.workspace.declare("projected", gate_up_.rows())) {}

void Mlp::forward(const Pass& pass, Rows x, Rows out) const {
  const Rows gate_up = projected_(pass.step);
  const Rows activations = gate_up.columns(0, down_.columns);
  gate_up_(pass.backend, x, gate_up);
  pass.backend.swiglu(gate_up, swiglu_limit_, activations);
  pass.backend.linear(down_, activations, out);
}

Moe::Moe(ModelParts& parts, RouterSpec router, ExpertLayer experts, std::optional<Mlp> shared)
    : router_(std::move(router)),
      router_weights_(parts.weights.matrix({router_.module, static_cast<int>(experts.experts.size())},
                                           experts.experts.front().gate.columns, router_.storage)),
      shared_(std::move(shared)),
      logits_(parts.workspace.declare("router logits", router_weights_.rows)),
      picks_(parts.workspace.declare("picks", router_.rule.picks * sizeof(Pick) / sizeof(float))) {
  experts.picks = router_.rule.picks;
  layer_ = parts.experts.add_layer(std::move(experts));
  if (parts.forced_routing) {
    router_.picks_by_token =
        parts.weights.constant(parts.forced_routing(layer_, router_weights_.rows, router_.rule.picks));
  }
}

void Moe::forward(const Pass& pass, Rows x, Rows out) const {
  Router router = router_.rule;
  router.bias = router_.bias.get();
  router.picks_by_token = router_.picks_by_token.get();
  auto* picks = picks_.as<Pick>();
  pass.backend.linear(router_weights_, x, logits_(pass.step));
  pass.backend.route(pass.step, router, logits_(pass.step), picks);

  pass.experts.start(layer_, x, picks);
  if (shared_) {
    shared_->forward(pass, x, out);
  } else {
    pass.backend.clear(out);
  }
  pass.experts.finish(layer_, x, picks, out);
}

}  // namespace tandem
