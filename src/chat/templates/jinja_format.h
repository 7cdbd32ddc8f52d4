#pragma once

#include <map>
#include <string>

#include "chat/templates/chat_format.h"
#include "chat/templates/jinja.h"
#include "chat/templates/template_probe.h"

namespace tandem {

// A model's Jinja chat template, given the variables that transformers gives it.
class JinjaFormat : public ChatFormat {
 public:
  // tool_source serves requests that declare tools. named_tokens holds "bos_token" and the like.
  // Throws Error for a template that does not parse, or that leaves out the last user message.
  JinjaFormat(const std::string& plain_source, const std::string& tool_source,
              std::map<std::string, std::string> named_tokens);

  [[nodiscard]] std::string write(Conversation conversation) const override;
  [[nodiscard]] std::string_view part_separator() const override { return "\n"; }
  [[nodiscard]] const FormatTraits& traits(bool with_tools) const override {
    return (with_tools ? for_tools_ : plain_).traits.format;
  }

 private:
  struct Template {
    JinjaTemplate render;
    TemplateTraits traits;
  };

  [[nodiscard]] Template load(const std::string& source, bool with_tools) const;

  std::map<std::string, std::string> named_tokens_;
  Template plain_;
  Template for_tools_;
};

}  // namespace tandem
