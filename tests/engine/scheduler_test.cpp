#include "engine/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace tandem {
namespace {

constexpr int kVocabulary = 1000;

int32_t successor(std::span<const int32_t> history) {
  uint32_t hash = 1;
  for (const int32_t token : history) hash = hash * 31 + token;
  return static_cast<int32_t>(hash % kVocabulary);
}

// A model whose whole memory is the tokens in its pages, so a page that is shared, lost or stale changes its output.
class PagedModel {
 public:
  explicit PagedModel(int pages) : memory_(static_cast<size_t>(pages) * kPageTokens) {}

  std::vector<Sample> run(const Batch& batch) {
    std::vector<int32_t> predictions;
    for (const Segment& segment : batch.segments) {
      std::vector<int32_t> history;
      for (int position = 0; position < segment.position + std::ssize(segment.tokens); ++position) {
        int32_t& cell = memory_.at(segment.pages[position / kPageTokens] * kPageTokens + position % kPageTokens);
        if (position >= segment.position) cell = segment.tokens[position - segment.position];
        history.push_back(cell);
        if (position >= segment.position) predictions.push_back(successor(history));
      }
    }
    rows_computed += predictions.size();
    widest_step = std::max(widest_step, predictions.size());
    std::vector<Sample> samples;
    for (const Draw& draw : batch.draws) {
      const int32_t predicted = predictions.at(draw.row);
      samples.push_back(
          {{draw.spec.given_token >= 0 ? draw.spec.given_token : predicted, static_cast<float>(predicted)}});
    }
    return samples;
  }

  size_t rows_computed = 0;
  size_t widest_step = 0;

 private:
  std::vector<int32_t> memory_;
};

struct Client {
  Request request;
  CancelFlag cancel = std::make_shared<std::atomic<bool>>(false);
  std::vector<Event> events;

  void join(Scheduler& scheduler) {
    scheduler.add(request, [this](Event event) { return events.push_back(std::move(event)), true; }, cancel);
  }
};

TEST(Scheduler, RequestsGetTheirOwnAnswersThroughChunksAndPreemption) {
  constexpr int kPages = 5;
  constexpr int kStepTokens = 37;
  std::mt19937 random(5);
  Scheduler scheduler(4, kPages, kStepTokens);
  PagedModel model(kPages);
  std::vector<Client> clients(30);
  size_t rows_without_preemption = 0;
  for (Client& client : clients) {
    client.request.prompt.resize(1 + random() % 200);
    std::ranges::generate(client.request.prompt, [&] { return random() % kVocabulary; });
    client.request.sampling.max_new_tokens = random() % 5 == 0 ? 0 : static_cast<int>(random() % 300);
    client.request.score_prompt_from = 1 + random() % client.request.prompt.size();
    rows_without_preemption += client.request.prompt.size() + client.request.sampling.max_new_tokens;
    client.join(scheduler);
  }
  while (!scheduler.idle()) scheduler.complete(model.run(scheduler.next_batch()));

  EXPECT_GT(model.rows_computed, rows_without_preemption);
  EXPECT_EQ(model.widest_step, kStepTokens);
  EXPECT_EQ(scheduler.free_pages(), kPages);
  for (const auto& [request, cancel, events] : clients) {
    ASSERT_EQ(events.size(), std::max(request.sampling.max_new_tokens, 1));
    EXPECT_EQ(events.back().finish, Finish::kLength);
    size_t position = *request.score_prompt_from;
    for (const TokenScore& score : events[0].prompt_scores) {
      EXPECT_EQ(score.token, request.prompt.at(position));
      EXPECT_EQ(score.logprob, successor(std::span(request.prompt).first(position++)));
    }
    EXPECT_EQ(position, request.prompt.size());
    std::vector<int32_t> history = request.prompt;
    for (int i = 0; i < request.sampling.max_new_tokens; ++i) {
      history.push_back(successor(history));
      ASSERT_EQ(events[i].token->token, history.back());
    }
  }
}

TEST(Scheduler, ACancelledOrFailedRequestFreesItsPagesAndSparesTheRest) {
  Scheduler scheduler(3, 3, 64);
  std::vector<Client> clients(3, {{.prompt = {1, 2}}});
  for (Client& client : clients) {
    client.cancel = std::make_shared<std::atomic<bool>>(false);
    client.join(scheduler);
  }
  scheduler.next_batch();
  *clients[0].cancel = true;
  scheduler.complete(std::vector<Sample>{{{5, 0}}, {{-1, 0}}, {{6, 0}}});
  EXPECT_EQ(clients[1].events.at(0).finish, Finish::kFailed);
  EXPECT_EQ(scheduler.free_pages(), 2);
  const Batch batch = scheduler.next_batch();
  ASSERT_EQ(batch.segments.size(), 1);
  EXPECT_EQ(batch.segments[0].tokens[0], 6);
}

TEST(Scheduler, StopTokensAreBarredUntilTheLeastLength) {
  Scheduler scheduler(1, 1, 64);
  Client client{{.prompt = {1}, .sampling = {.min_new_tokens = 1, .stop_token_ids = {9}}}};
  client.join(scheduler);
  EXPECT_EQ(scheduler.next_batch().draws.at(0).edits.at(0).apply(3), -INFINITY);
  scheduler.complete(std::vector<Sample>{{{4, 0}}});
  EXPECT_TRUE(scheduler.next_batch().draws.at(0).edits.empty());
  scheduler.complete(std::vector<Sample>{{{9, 0}}});
  EXPECT_EQ(client.events.back().finish, Finish::kStopToken);
  EXPECT_TRUE(scheduler.idle());
}

}  // namespace
}  // namespace tandem
