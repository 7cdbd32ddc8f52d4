#pragma once

#include "text/markup.h"

namespace tandem {

// Adds to a chat request what the model was trained to see, but its chat format leaves to the caller.
// Throws BadRequest for a malformed conversation.
void complete_history(const Markup& markup, nlohmann::ordered_json& request);

}  // namespace tandem
