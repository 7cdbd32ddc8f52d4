// A tokenizer.json, and after the first "@@" a text for it.

#include "tokenizer/tokenizer.h"

#include "fuzz/target.h"
#include "support/temp_folder.h"

void fuzz(std::string_view input) try {
  static const tandem::test::TempFolder kFolder;
  const size_t cut = std::min(input.find("@@"), input.size());
  kFolder.write("tokenizer.json", input.substr(0, cut));
  const auto tokenizer = tandem::Tokenizer::load(kFolder.path());
  const std::vector<int32_t> tokens = tokenizer.encode(input.substr(cut), /*add_special_tokens=*/true);
  for (const int32_t token : tokens)
    tandem::ensure(token >= 0 && token < tokenizer.vocab_size(), "an id is in the vocabulary");
  std::ignore = tokenizer.decode(tokens, /*skip_special_tokens=*/false);
} catch (const tandem::Error&) {
  return;
} catch (const tandem::BadRequest&) {
  return;
}
