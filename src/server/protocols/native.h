#pragma once

#include "server/protocols/protocol.h"

// SGLang's own routes.
namespace tandem::server::native {

std::unique_ptr<Translation> read_generate(Json& body, const ServedModel& model, Generation& generation);

Json model_info(const ServedModel& model);

Json error(const Failure& failure);

}  // namespace tandem::server::native
