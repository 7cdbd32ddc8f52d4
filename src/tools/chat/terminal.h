#pragma once

#include "tools/chat/client.h"

namespace tandem {

// Sends each message from standard input until that ends. Answers go to standard output, and all else, reasoning
// too, to standard error. At a terminal a failed turn can be tried again; elsewhere it throws Error.
void run_chat(const ChatOptions& options);

}  // namespace tandem
