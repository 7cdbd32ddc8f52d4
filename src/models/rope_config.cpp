#include "models/rope_config.h"

#include <algorithm>
#include <climits>
#include <nlohmann/json.hpp>
#include <string>

#include "base/error.h"
#include "base/strings.h"
#include "models/config_checks.h"
#include "models/model_config.h"

namespace tandem {
namespace {

// Later ones win.
constexpr const char* kRopeSections[] = {"rope_parameters", "rope_scaling"};

bool has_layer_types(const Config& section) {
  return std::ranges::any_of(section.keys(), [&](const std::string& key) { return section.has_section(key); });
}

Config section_of_layer_type(const Config& section, std::string_view layer_type) {
  for (const std::string& key : section.keys()) {
    if (!section.has(key) || section.has_section(key)) continue;
    // transformers leaves its defaults beside the layers' sections, and ignores them.
    const bool is_ignored =
        key == "rope_type" ? section.text(key) == "default" : is_among(key, "rope_theta partial_rotary_factor");
    if (!is_ignored) section.refuse(key, "stands beside settings for each type of layer; move it into one of them");
  }
  if (!section.has(layer_type)) section.refuse(layer_type, "is missing; use the config that came with the model");
  return section.section(layer_type);
}

Config merge_rope(const Config& earlier, Config later) {
  // The mrope keys give images several axes. A text token has the same position on all of them.
  later.require_known_keys(
      "rope_type type rope_theta partial_rotary_factor factor original_max_position_embeddings low_freq_factor "
      "high_freq_factor beta_fast beta_slow truncate mscale mscale_all_dim attention_factor attn_factor "
      "extrapolation_factor finetuned frequency_divisors mrope_section mrope_interleaved");
  if (later.has("type")) {
    const std::string type = later.text("type");
    if (later.text("rope_type", type) != type) later.refuse("type", "contradicts rope_type; give only one of them");
    later = later.with("rope_type", type);
  }
  if (later.keys().empty()) return earlier;
  // A GGUF's divisors stand for its type of scaling, so another type replaces them.
  return later.with_defaults(later.has("rope_type") ? earlier.with("frequency_divisors", nullptr) : earlier);
}

Config merge_rope_sections(const Config& config, std::string_view layer_type, bool typed_only) {
  Config merged = config.section(kRopeSections[0]).only("");
  const Config overrides = overrides_in(config);
  for (const Config* origin : {&config, &overrides}) {
    if (!typed_only) merged = merge_rope(merged, origin->only("rope_theta partial_rotary_factor"));
    for (const char* key : kRopeSections) {
      const Config section = origin->section(key);
      const bool turned_off =
          origin == &overrides && !overrides.has(key) && std::ranges::count(overrides.keys(), key) > 0;
      if (turned_off) {
        merged = merge_rope(merged, section.with("rope_type", "default"));
      } else if (has_layer_types(section)) {
        merged = merge_rope(merged, section_of_layer_type(section, layer_type));
      } else if (!typed_only) {
        merged = merge_rope(merged, section);
      }
    }
  }
  return merged;
}

}  // namespace

void check_rope_keys(const Config& config, std::string_view family_keys) {
  // Exporters add these. Only their usual values leave the maths alone.
  require_flag(config, "rope_interleaved", false);
  require_flag(config, "rope_traditional", false);
  require_text(config, "position_embedding_type", "rope");
  constexpr std::string_view kUsualRopeKeys =
      "rope_theta rope_parameters rope_scaling partial_rotary_factor rope_interleaved rope_traditional";
  for (const std::string& key : config.keys()) {
    std::string words = key;
    std::ranges::replace(words, '_', ' ');
    const bool is_about_rope = is_among("rope", words) || is_among("rotary", words) || is_among("yarn", words);
    if (is_about_rope && config.has(key) && !is_among(key, kUsualRopeKeys) && !is_among(key, family_keys))
      config.refuse_unknown(key);
  }
}

Config rope_section(const Config& config, std::string_view layer_type) {
  return merge_rope_sections(config, layer_type, /*typed_only=*/false);
}

Config typed_rope_section(const Config& config, std::string_view layer_type) {
  return merge_rope_sections(config, layer_type, /*typed_only=*/true);
}

RopeFrequencies read_frequencies(const Config& config, const Config& section, int dimensions, double theta) {
  // transformers lets the top level's trained length win over the section's.
  const Config scaling = section.updated(config.only("original_max_position_embeddings"));
  return scaled_frequencies(dimensions, theta, scaling, config.integer("max_position_embeddings", 1, INT_MAX));
}

Rotation read_rotation(const Config& config, DenseWeights& weights, int dimensions, bool adjacent) {
  const Config section = rope_section(config);
  return {weights, read_frequencies(config, section, dimensions, read_positive(section, "rope_theta", 10000)),
          adjacent};
}

int read_rotated_dimensions(const Config& config, const Config& section, std::string_view key, int head_dim,
                            double usual_share) {
  const double share = section.number("partial_rotary_factor", usual_share);
  if (!(share > 0 && share <= 1)) section.refuse("partial_rotary_factor", "must be above 0, and at most 1");
  const auto by_share = static_cast<int>(share * head_dim);
  const int dimensions = read_multiple(config, key, 2, head_dim, by_share);
  if (section.has("partial_rotary_factor") && dimensions != by_share) {
    config.refuse(
        key, fmt::format("is {}, but partial_rotary_factor makes it {}; correct one of them", dimensions, by_share));
  }
  return dimensions;
}

int read_max_positions(const Config& config) {
  const int stated = config.integer("max_position_embeddings", 1, INT_MAX);
  const Config overrides = overrides_in(config);
  const Config given = overrides.section(kRopeSections[0]).updated(overrides.section(kRopeSections[1]));
  if (overrides.has("max_position_embeddings") || !given.has("factor")) return stated;
  const Config own = config.section(kRopeSections[0]).updated(config.section(kRopeSections[1]));
  const std::string type = given.text("rope_type", given.text("type", own.text("rope_type", own.text("type", ""))));
  if (!is_among(type, "yarn linear")) return stated;
  const int trained = own.updated(given).integer("original_max_position_embeddings", 1, INT_MAX, stated);
  return static_cast<int>(std::clamp<double>(given.number("factor") * trained, stated, INT_MAX));
}

}  // namespace tandem
