#include "layers/moe.h"

#include <utility>

namespace tandem {

Moe::Moe(ModelParts& parts, RouterSpec router, ExpertLayer experts, std::optional<Mlp> shared)
    : router_(std::move(router)),
      router_weights_(parts.weights.matrix({router_.module, static_cast<int>(experts.experts.size())},
                                           experts.experts.front().gate.columns, router_.storage)),
      shared_(std::move(shared)),
      logits_(parts.workspace.declare("router logits", router_weights_.rows)),
      picks_(parts.workspace.declare("picks", router_.rule.picks * sizeof(Pick) / sizeof(float))),
      guess_logits_(parts.workspace.declare_short("guess logits", router_weights_.rows)),
      guesses_(parts.workspace.declare_short(parts.routed_layers % 2 == 0 ? "even guesses" : "odd guesses",
                                             router_.rule.picks * sizeof(Pick) / sizeof(float))),
      guesses_by_token_(router_.picks_by_token) {
  experts.picks = router_.rule.picks;
  const int routed_layer = parts.routed_layers++;
  const MatrixSource& down = experts.experts.front().down;
  const Range width = parts.shard.of(down.columns, group_columns(down.format));
  if (width.empty()) return;
  for (ExpertSource& expert : experts.experts)
    expert = {expert.gate.part(width), expert.up.part(width), expert.down.column_part(width)};
  layer_ = parts.experts.add_layer(std::move(experts));
  if (!parts.forced_routing) return;
  const ForcedTables forced = parts.forced_routing(routed_layer, router_weights_.rows, router_.rule.picks);
  if (!forced.picks.empty()) router_.picks_by_token = parts.weights.constant(forced.picks);
  if (!forced.guesses.empty()) guesses_by_token_ = parts.weights.constant(forced.guesses);
}

void Moe::route(const Pass& pass, Rows x, const int32_t* picks_by_token, Rows logits, Pick* picks) const {
  Router router = router_.rule;
  router.bias = router_.bias.get();
  router.picks_by_token = picks_by_token;
  pass.backend.linear(router_weights_, x, logits);
  pass.backend.route(pass.step, router, logits, picks);
}

bool Moe::wants_to_guess(const Pass& pass) const { return layer_ && pass.experts.wants_guesses(*layer_); }

void Moe::guess(const Pass& pass, Rows x) const {
  route(pass, x, guesses_by_token_.get(), guess_logits_(pass.step), guesses_.as<Pick>());
  pass.experts.guess(layer_.value(), guesses_.as<Pick>());
}

// In a short step the shared expert runs beside the router and the routed experts, and fills the gaps between their
// kernels.
void Moe::forward(const Pass& pass, Rows x, Rows out) const {
  const auto run_shared = [&] { shared_ ? shared_->forward(pass, x, out) : pass.backend.clear(out); };
  if (!layer_) return run_shared();
  auto* picks = picks_.as<Pick>();
  pass.mark(Branch::kFirst);
  route(pass, x, router_.picks_by_token.get(), logits_(pass.step), picks);
  if (pass.tap != nullptr) pass.tap->on_picks(pass, *layer_, picks, router_.rule.picks);
  pass.experts.start(*layer_, x, picks);
  if (pass.experts.offloads(*layer_)) {  // the CPU takes longest, so nothing may delay its start
    pass.mark(Branch::kFirst);
    pass.mark(Branch::kGuess);
  }
  if (!pass.is_short()) run_shared();
  pass.experts.finish(*layer_, x, picks, out, [&] {
    if (pass.is_short()) pass.fork_and_join(Branch::kFirst, run_shared);
  });
}

}  // namespace tandem
