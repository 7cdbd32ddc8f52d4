// A GGUF file: its tensors' values, its tokenizer and template, and its model as far as declaring the layers.

#include "checkpoint/gguf/gguf.h"

#include "chat/templates/chat_format.h"
#include "fuzz/target.h"
#include "models/model_config.h"
#include "models/registry.h"
#include "support/temp_folder.h"
#include "tokenizer/tokenizer.h"

namespace {

void unless_refused(const std::function<void()>& action) try { action(); } catch (const tandem::Error&) {
  return;
} catch (const tandem::BadRequest&) {
  return;
}

void read_tensors(const std::filesystem::path& file) {
  tandem::Gguf gguf(file);
  for (const std::string& name : gguf.unused()) {
    unless_refused([&] {
      const tandem::MatrixSource source = whole_tensor(gguf, find_present(gguf, {name}));
      const size_t count = static_cast<size_t>(source.rows) * source.columns;
      tandem::ensure(count <= 8 * file_size(file), "a tensor lies inside its file");
      std::vector<float> values(count);
      tandem::ReadBuffer buffer;
      read_floats(source, buffer, values.data());
    });
  }
}

}  // namespace

void fuzz(std::string_view input) {
  static const tandem::test::TempFolder kFolder;
  kFolder.write("model.gguf", input);
  const std::filesystem::path file = kFolder.path() / "model.gguf";
  unless_refused([&] { read_tensors(file); });
  unless_refused([&] { std::ignore = tandem::Tokenizer::load(file).encode("ab <s> 123é", true); });
  unless_refused([&] { tandem::load_chat_format(file); });
  unless_refused([&] {
    tandem::Gguf gguf(file);
    std::ignore = gguf.generation_config();
    const tandem::Config config = tandem::read_model_config(gguf);
    const auto tensors = tandem::with_published_names(gguf, tandem::find_family(config).gguf);
    tandem::ModelParts parts(*tensors, *tensors, {});
    tandem::build_model(config, parts);
  });
}
