#pragma once

// RoPE's settings. A config has them at its top level, in rope_parameters (transformers 5) and in rope_scaling, and
// either section may hold one further section for each type of layer. A key that is not understood is refused, since
// a wrong RoPE still gives fluent text.

#include <string_view>

#include "checkpoint/config.h"
#include "layers/rope.h"

namespace tandem {

// Throws for a top-level key about RoPE that is neither a usual one nor among `family_keys`.
void check_rope_keys(const Config& config, std::string_view family_keys);

// All that applies to layers of one type, as one flat section, with the type of scaling under rope_type. The top level
// yields to rope_parameters, that to rope_scaling, and all of them to the user's overrides.
Config rope_section(const Config& config, std::string_view layer_type = "full_attention");
// The same, from only the sections that name this type of layer.
Config typed_rope_section(const Config& config, std::string_view layer_type);

// The frequencies of `dimensions` rotated dimensions, as a rope_section() scales them.
RopeFrequencies read_frequencies(const Config& config, const Config& section, int dimensions, double theta);
// The RoPE of a model that has only one.
Rotation read_rotation(const Config& config, DenseWeights& weights, int dimensions, bool adjacent);

// How many of a head's dimensions rotate: by partial_rotary_factor, by the family's own `key`, or else `usual_share`.
int read_rotated_dimensions(const Config& config, const Config& section, std::string_view key, int head_dim,
                            double usual_share);

// max_position_embeddings, or more where an override stretches RoPE and leaves that key alone.
int read_max_positions(const Config& config);

}  // namespace tandem
