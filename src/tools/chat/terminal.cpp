#include "tools/chat/terminal.h"

#include <poll.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>

#include "base/clock.h"
#include "base/error.h"
#include "base/printable.h"

namespace tandem {
namespace {

std::atomic<bool> interrupted{false};

// While it lives, Ctrl-C stops the reply rather than the program.
class InterruptGuard {
 public:
  InterruptGuard() {
    interrupted = false;
    std::signal(SIGINT, [](int /*signal*/) { interrupted = true; });
  }
  InterruptGuard(const InterruptGuard&) = delete;
  InterruptGuard& operator=(const InterruptGuard&) = delete;
  ~InterruptGuard() { std::signal(SIGINT, SIG_DFL); }
};

void print_aside(std::string_view text) {
  static const bool dims = isatty(STDERR_FILENO) != 0 && std::getenv("NO_COLOR") == nullptr;
  std::cerr << (dims ? "\x1b[2m" : "") << text << (dims ? "\x1b[0m" : "");
}

// Reasoning gets a margin, and an empty line before the answer.
class ReplyPrinter {
 public:
  void print(std::string_view reasoning, std::string_view content) {
    if (!first_piece_) first_piece_ = monotonic_seconds();
    if (reasoning_ == reasoning.empty()) finish_part();
    reasoning_ = !reasoning.empty();
    std::string aside;
    for (const char c : printable(reasoning, "\n\t")) {
      aside.append(in_line_ ? "" : "| ").push_back(c);
      in_line_ = c != '\n';
    }
    if (reasoning_) return print_aside(aside);
    std::cout << printable(content, "\n\t") << std::flush;
    in_line_ = !content.ends_with('\n');
  }

  void finish_part() {
    if (in_line_) (reasoning_ ? std::cerr : std::cout) << '\n' << std::flush;
    if (reasoning_) std::cerr << '\n';
    in_line_ = reasoning_ = false;
  }

  [[nodiscard]] double seconds() const { return first_piece_ ? monotonic_seconds() - *first_piece_ : 0; }

 private:
  bool reasoning_ = false;
  bool in_line_ = false;
  std::optional<double> first_piece_;
};

// Lines that arrive together at a terminal were pasted, and make one message. So does a line that ends in a backslash.
std::optional<std::string> read_message(bool at_terminal) {
  constexpr int kPasteMilliseconds = 20;
  if (at_terminal) std::cerr << "> ";
  std::optional<std::string> message;
  for (std::string line; std::getline(std::cin, line);) {
    if (line.ends_with('\r')) line.pop_back();
    const bool continued = line.ends_with('\\');
    if (continued) line.pop_back();
    message = message ? *message + '\n' + line : line;
    pollfd input{STDIN_FILENO, POLLIN};
    if (!continued && !(at_terminal && poll(&input, 1, kPasteMilliseconds) > 0)) break;
  }
  return message;
}

ChatTurn show_reply(const ChatOptions& options, const std::vector<ChatTurn>& history, bool at_terminal) {
  const InterruptGuard guard;
  ReplyPrinter printer;
  ChatReply reply;
  try {
    reply = stream_reply(
        options, history, [&](auto reasoning, auto content) { printer.print(reasoning, content); }, interrupted);
  } catch (const Error&) {
    printer.finish_part();
    throw;
  }
  const double seconds = printer.seconds();
  printer.finish_part();
  if (reply.finish_reason.empty()) print_aside("[stopped]\n");
  if (reply.finish_reason == "length") print_aside("[cut off by --max-tokens or the context]\n");
  if (at_terminal && reply.tokens > 1 && seconds > 0)
    print_aside(fmt::format("[{} tokens, {:.1f} a second]\n", reply.tokens, (reply.tokens - 1) / seconds));
  return reply.turn;
}

}  // namespace

void run_chat(const ChatOptions& options) {
  const bool at_terminal = isatty(STDIN_FILENO) != 0;
  if (at_terminal)
    print_aside(
        fmt::format("Chatting with {}. /new starts again, Ctrl-C stops a reply, and Ctrl-D quits.\n", options.url));
  std::vector<ChatTurn> history;
  while (const std::optional<std::string> message = read_message(at_terminal)) {
    if (message == "/quit" || message == "/exit") return;
    if (message == "/new") history.clear();
    if (message == "/new" || message->find_first_not_of(" \t\n") == std::string::npos) continue;
    history.push_back({"user", *message});
    try {
      history.push_back(show_reply(options, history, at_terminal));
    } catch (const Error& error) {
      if (!at_terminal) throw;
      history.pop_back();
      std::cerr << "error: " << printable(error.what()) << '\n';
    }
  }
  if (at_terminal) std::cerr << '\n';
}

}  // namespace tandem
