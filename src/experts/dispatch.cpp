#include "experts/dispatch.h"

#include "base/clock.h"

namespace tandem {

void ExpertDispatch::start(int layer, Rows x, const Pick* picks) {
  HostLink* link = device_.host_link();
  if (link != nullptr && store_.any_in_ram(layer)) link->send(x, picks, store_.layer(layer).picks);
}

void ExpertDispatch::finish(int layer, Rows x, const Pick* picks, Rows out) {
  if (store_.any_on_gpu(layer)) device_.add_experts(store_.gpu_table(layer), x, picks, out);
  if (!store_.any_in_ram(layer)) return;
  const auto on_cpu = [this, layer](Rows host_x, const Pick* host_picks, Rows host_out) {
    const double start = monotonic_seconds();
    cpu_.add_experts(store_.ram_table(layer), host_x, host_picks, host_out);
    cpu_seconds_ += monotonic_seconds() - start;
  };
  if (HostLink* link = device_.host_link()) {
    link->receive(on_cpu, out);
  } else {
    on_cpu(x, picks, out);
  }
}

}  // namespace tandem
