// A config.json, as far as declaring the model's layers.

#include "base/error.h"
#include "checkpoint/dummy.h"
#include "checkpoint/model_files.h"
#include "fuzz/target.h"
#include "models/registry.h"

void fuzz(std::string_view input) try {
  const auto config = tandem::text_model_config(tandem::Config::parse(input, "config.json"));
  const auto checkpoint = tandem::make_dummy_checkpoint();
  tandem::ModelParts parts(*checkpoint, *checkpoint, {});
  tandem::build_model(config, parts);
} catch (const tandem::Error&) {
  return;
}
