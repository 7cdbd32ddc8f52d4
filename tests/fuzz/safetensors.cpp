// A model.safetensors, and after the first "@@" an index for it.

#include "checkpoint/safetensors/safetensors.h"

#include "fuzz/target.h"
#include "support/temp_folder.h"

void fuzz(std::string_view input) try {
  const tandem::test::TempFolder folder;
  const size_t cut = input.find("@@");
  folder.write(cut == std::string_view::npos ? "model.safetensors" : "a.safetensors", input.substr(0, cut));
  if (cut != std::string_view::npos) folder.write("model.safetensors.index.json", input.substr(cut + 2));
  const auto checkpoint = tandem::open_safetensors(folder.path());
  for (const std::string& name : checkpoint->unused()) {
    const tandem::TensorInfo& tensor = *checkpoint->find({name});
    if (tensor.dtype != "BF16") continue;
    uint64_t bytes = 2;
    for (const int64_t extent : tensor.shape) bytes *= extent;
    tandem::ensure(bytes <= input.size(), "a tensor lies inside its file");
    std::vector<std::byte> content(bytes);
    checkpoint->read(tensor, 0, content);
  }
} catch (const tandem::Error&) {
  return;
}
