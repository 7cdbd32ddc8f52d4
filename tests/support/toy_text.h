#pragma once

#include <nlohmann/json.hpp>

#include "server/served_model.h"
#include "support/temp_folder.h"

namespace tandem::test {

using Json = nlohmann::json;

// GPT-2's spelling of bytes: printable Latin-1 as itself, and the others from U+0100 on.
inline Json byte_vocabulary() {
  Json vocabulary;
  int next_stand_in = 0x100;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    vocabulary[Json::parse(fmt::format(R"("\u{:04x}")", printable ? byte : next_stand_in++)).get<std::string>()] = byte;
  }
  return vocabulary;
}

// Every byte is the token of that number, and two special tokens follow.
inline void load_toy_text(server::ServedModel& model) {
  const TempFolder folder;
  Json tokenizer = Json::parse(R"({
    "model": {"type": "BPE", "merges": []},
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "decoder": {"type": "ByteLevel"},
    "added_tokens": [{"id": 256, "content": "<eos>", "special": true}, {"id": 257, "content": "<tool>", "special": true}]
  })");
  tokenizer["model"]["vocab"] = byte_vocabulary();
  folder.write("tokenizer.json", tokenizer.dump());
  folder.write("chat_template.jinja",
               "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{% if tools %}[tools]{% endif %}[bot]");
  model.tokenizer = Tokenizer::load(folder.path());
  model.chat_format = load_chat_format(folder.path());
}

}  // namespace tandem::test
