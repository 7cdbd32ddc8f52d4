#pragma once

#include <map>
#include <string>

#include "text/chat_format.h"
#include "text/jinja.h"

namespace tandem {

// A model's Jinja chat template, given the variables that transformers gives it.
class JinjaFormat : public ChatFormat {
 public:
  // tool_template serves requests that declare tools. named_tokens holds "bos_token" and the like.
  JinjaFormat(JinjaTemplate plain_template, JinjaTemplate tool_template,
              std::map<std::string, std::string> named_tokens);

  [[nodiscard]] std::string render(const nlohmann::ordered_json& request) const override;

 private:
  JinjaTemplate plain_template_;
  JinjaTemplate tool_template_;
  std::map<std::string, std::string> named_tokens_;
  bool knows_developers_;  // a template drops the messages of a role that it does not know
};

}  // namespace tandem
