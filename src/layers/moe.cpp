#include "layers/moe.h"

#include <utility>

namespace tandem {

Moe::Moe(ModelParts& parts, RouterSpec router, ExpertLayer experts, std::optional<Mlp> shared)
    : router_(std::move(router)),
      router_weights_(parts.weights.matrix({router_.module, static_cast<int>(experts.experts.size())},
                                           experts.experts.front().gate.columns, router_.storage)),
      shared_(std::move(shared)),
      logits_(parts.workspace.declare("router logits", router_weights_.rows)),
      picks_(parts.workspace.declare("picks", router_.rule.picks * sizeof(Pick) / sizeof(float))) {
  experts.picks = router_.rule.picks;
  const int routed_layer = parts.routed_layers++;
  const MatrixSource& down = experts.experts.front().down;
  const Range width = parts.shard.of(down.columns, group_columns(down.format));
  if (width.empty()) return;
  for (ExpertSource& expert : experts.experts)
    expert = {expert.gate.part(width), expert.up.part(width), expert.down.column_part(width)};
  layer_ = parts.experts.add_layer(std::move(experts));
  if (parts.forced_routing) {
    router_.picks_by_token =
        parts.weights.constant(parts.forced_routing(routed_layer, router_weights_.rows, router_.rule.picks));
  }
}

void Moe::forward(const Pass& pass, Rows x, Rows out) const {
  auto* picks = picks_.as<Pick>();
  if (layer_) {
    Router router = router_.rule;
    router.bias = router_.bias.get();
    router.picks_by_token = router_.picks_by_token.get();
    pass.backend.linear(router_weights_, x, logits_(pass.step));
    pass.backend.route(pass.step, router, logits_(pass.step), picks);
    if (pass.tap != nullptr) pass.tap->on_picks(pass, *layer_, picks, router.picks);
    pass.experts.start(*layer_, x, picks);
  }
  if (shared_) {
    shared_->forward(pass, x, out);
  } else {
    pass.backend.clear(out);
  }
  if (layer_) pass.experts.finish(*layer_, x, picks, out);
}

}  // namespace tandem
