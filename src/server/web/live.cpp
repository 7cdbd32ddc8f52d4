#include "server/web/live.h"

#include <nlohmann/json.hpp>

namespace tandem::server {
namespace {

constexpr int kVersion = 1;  // also in web/main.js

Json describe(const StepTotals& totals) {
  Json json{{"steps", totals.steps},
            {"tokens", totals.tokens},
            {"seconds", totals.seconds},
            {"cpu_expert_seconds", totals.cpu_expert_seconds},
            {"between_seconds", totals.between_seconds},
            {"expert_bytes", totals.expert_bytes},
            {"missed_bytes", totals.missed_bytes},
            {"cpu_bytes", totals.cpu_bytes},
            {"guesses", totals.guesses},
            {"right_guesses", totals.right_guesses}};
  if (totals.floor_seconds) json["floor_seconds"] = *totals.floor_seconds;
  return json;
}

Json describe(const MemoryItem& item) { return {{"name", item.name}, {"ram", item.ram}, {"gpu", item.gpu}}; }

Json describe(const LayerActivity& layer) {
  std::string on_gpu;
  for (const bool there : layer.on_gpu) on_gpu += there ? '1' : '0';
  Json json;
  json["on_gpu"] = std::move(on_gpu);
  json["picks"] = layer.picks;
  return json;
}

template <typename Item>
Json describe(const std::vector<Item>& items) {
  Json list = Json::array();
  for (const Item& item : items) list.push_back(describe(item));
  return list;
}

}  // namespace

HttpPiece live(const Call& call) {
  Generator& engine = *call.model.generator;
  const Activity activity = engine.activity();
  const EngineStats stats = engine.stats();
  Json json{{"version", kVersion},
            {"model", call.model.name},
            {"started", call.model.created},
            {"cpu", activity.cpu},
            {"gpu", activity.gpu ? Json(*activity.gpu) : Json()},
            {"ranks", engine.info().ranks},
            {"running", stats.running},
            {"waiting", stats.waiting},
            {"pool_tokens", engine.info().pool_tokens},
            {"used_tokens", stats.used_tokens},
            {"prefix_tokens", stats.idle_prefix_tokens + stats.ram_prefix_tokens},
            {"drafts",
             {{"rounds", stats.drafts.rounds}, {"checked", stats.drafts.checked}, {"accepted", stats.drafts.accepted}}},
            {"memory", describe(activity.memory)},
            {"decode", describe(activity.decode)},
            {"prefill", describe(activity.prefill)}};
  json["layers"] = describe(activity.layers);
  return {.headers = {"Cache-Control: no-store"}, .body = dump_json(json)};
}

}  // namespace tandem::server
