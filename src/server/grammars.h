#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "chat/grammar/grammar.h"
#include "engine/generator.h"

namespace tandem::server {

// Compiles and follows requests' grammars on threads of its own, so that neither the engine nor another client waits
// for a slow one. Safe from any thread.
class Grammars {
 public:
  struct Compilation;

  // The vocabulary is made when it is first needed.
  explicit Grammars(std::function<GrammarVocabulary()> make_vocabulary);

  // Queues the grammar for compiling, unless a recent request had the same one. It is skipped if its requests have
  // ended when its turn comes.
  std::shared_ptr<Compilation> compile(GrammarSource source);
  // For one sequence. It is not ready until the grammar is.
  static std::shared_ptr<Constraint> follow(std::shared_ptr<Compilation> compilation);

 private:
  void serve(const std::stop_token& stop);
  void remember(const std::shared_ptr<Compilation>& compilation);

  std::function<GrammarVocabulary()> make_vocabulary_;
  std::once_flag vocabulary_made_;
  std::optional<GrammarVocabulary> vocabulary_;
  std::mutex mutex_;
  std::condition_variable_any queued_;
  std::deque<std::weak_ptr<Compilation>> queue_;
  std::list<std::weak_ptr<Compilation>> unfinished_;
  std::list<std::shared_ptr<Compilation>> finished_;  // latest first
  std::vector<std::jthread> threads_;
};

}  // namespace tandem::server
