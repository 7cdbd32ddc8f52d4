#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "chat/grammar/schema/program.h"

namespace tandem::schema {

// Follows a program along every way in which the output so far can be read.
class Machine {
 public:
  // What a call keeps for its array or object.
  struct Frame {
    uint64_t first_keys = 0;  // a bit for each of the first 64 properties
    int more_keys = -1;       // a list in keys_
    int count = 0;            // of items or keys
    int required = 0;         // keys among those
    int depth = 0;
    int caller = -1;  // in callers_

    auto operator<=>(const Frame&) const = default;
  };
  // How far an operation has come. It starts with zeros.
  struct Progress {
    int count = 0;  // of bytes, or of a text's characters
    int words_before = 0;
    int words_after = 0;  // those between still match
    Place place;
    uint64_t hash = 0;  // of a key

    auto operator<=>(const Progress&) const = default;
  };
  struct Thread {
    OpId op = 0;
    bool after_newline = false;
    Progress progress;
    Frame frame;

    auto operator<=>(const Thread&) const = default;
  };
  using Threads = std::vector<Thread>;

  // What was made since this began is dropped when it ends. For trying tokens.
  class Trial {
   public:
    explicit Trial(Machine& machine)
        : machine_(machine), callers_(machine.callers_.size()), keys_(machine.keys_.size()) {}
    Trial(const Trial&) = delete;
    Trial& operator=(const Trial&) = delete;
    ~Trial() {
      machine_.callers_.resize(callers_);
      machine_.keys_.resize(keys_);
    }

   private:
    Machine& machine_;
    size_t callers_;
    size_t keys_;
  };

  // The program must outlive it.
  explicit Machine(const Program& program);

  [[nodiscard]] const Program& program() const { return program_; }
  // Each is at an operation that reads bytes. There are none once the output has left the grammar.
  [[nodiscard]] const Threads& threads() const { return threads_; }

  void accept(std::string_view bytes);
  bool can_end();

  // Sets `next` to what the threads become after a symbol.
  void step(const Threads& threads, int symbol, Threads& next);

 private:
  struct Caller {
    OpId next;
    Frame frame;
  };
  struct KeyLink {
    uint64_t key;  // a property's number, or another key's hash
    int previous;
  };

  void settle(const Threads& threads);
  void enter(const Thread& thread, OpId op, int symbol, Threads& out);
  void run(const Thread& thread, int symbol, Threads& out);
  void read_words(const Thread& thread, const Op& op, int symbol, Threads& out);
  void read_text(const Thread& thread, const Op& op, int symbol, Threads& out);
  [[nodiscard]] bool passes(const Thread& thread, const Op& op) const;
  [[nodiscard]] bool has_room(const Frame& frame, int height) const {
    return height <= program_.max_depth() - frame.depth;
  }
  [[nodiscard]] bool has_linked_key(const Frame& frame, uint64_t key) const;
  [[nodiscard]] bool takes_key(const Frame& frame, const KeyRules& rules, int key) const;
  [[nodiscard]] bool takes_optional_key(const Frame& frame, const KeyRules& rules, int height) const;
  void link_key(Frame& frame, uint64_t key);

  const Program& program_;
  Threads threads_;
  // Threads share these, so they only grow.
  std::vector<Caller> callers_;
  std::vector<KeyLink> keys_;
};

}  // namespace tandem::schema
