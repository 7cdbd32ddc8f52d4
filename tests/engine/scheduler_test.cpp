#include <algorithm>

#include "engine/rig.h"
#include "support/captured_log.h"

namespace tandem::test {
namespace {

// What a batch writes is no other segment's, and what it holds is counted as in use.
void expect_pages_apart(const Batch& batch, const Rig& rig) {
  std::multiset<int32_t> held;
  for (const Segment& segment : batch.segments) held.insert(segment.pages.begin(), segment.pages.end());
  for (const Segment& segment : batch.segments) {
    for (const int32_t page : segment.pages.subspan(segment.position / kPageTokens)) EXPECT_EQ(held.count(page), 1);
  }
  const int distinct = static_cast<int>(std::set(held.begin(), held.end()).size());
  const int in_use = rig.plan.pages - rig.scheduler.cache().available_pages();
  EXPECT_TRUE(std::ssize(batch.segments) == rig.scheduler.running() ? distinct == in_use : distinct <= in_use);
}

void send_at_random(Rig& rig) {
  std::mt19937& random = rig.random;
  std::span<const int32_t> start;
  if (!rig.clients.empty() && random() % 4 != 0) {
    start = rig.clients[rig.clients.size() - 1 - random() % std::min<size_t>(rig.clients.size(), 6)].request.prompt;
    start = start.first(std::min<size_t>(start.size(), random() % 2 == 0 ? 600 : random() % 600));
  }
  Request request{rig.extend(start, start.empty() || random() % 3 != 0 ? 1 + random() % 300 : 0)};
  request.sampling.max_new_tokens = random() % 5 == 0 ? 0 : static_cast<int>(random() % 120);
  if (random() % 4 == 0) request.score_prompt_from = 1 + random() % request.prompt.size();
  rig.send(std::move(request));
}

// Drafts of any length, which go wrong at any place.
AfterStep random_drafts(Rig& rig, int& accepted) {
  return {.follow = [&](std::span<const SteppedRows> stepped) {
    for (const auto& [sequence, first_row, position, rows, drafts, kept] : stepped) {
      accepted += kept - (rows - drafts);
      if (sequence->tokens_left() != 1 || sequence->length() == sequence->prompt_tokens()) continue;
      std::vector<int32_t> text(sequence->tokens().begin(), sequence->tokens().end());
      for (size_t left = rig.random() % kMostTentativeRows; left > 0; --left)
        sequence->drafts.push_back(text.emplace_back(successor(text) + (rig.random() % 5 == 0 ? 1 : 0)));
    }
  }};
}

TEST(Scheduler, RandomArrivalsAbortsDraftsAndPressureLoseNoPageAndSpoilNoAnswer) {
  const std::array<PrefixPlan, 8> kinds{
      {{}, {true}, {true, 1}, {true, 12}, {true, 2, 1}, {true, 16, 8}, {true, 16, 2, 0, true}, {true, 16, 5, 0, true}}};
  std::array<int, 3> moves{};
  int resumed = 0;
  int accepted = 0;
  for (int seed = 0; seed < 128; ++seed) {
    SCOPED_TRACE(seed);
    const int step_tokens = std::array{3, 37, 300, 2048}[seed / 8 % 4];
    Rig rig(plan_of(1 + seed % 5, 8 + seed % 7, kinds[seed % kinds.size()]), step_tokens);
    rig.random.seed(seed);
    while (rig.clients.size() < 60 || !rig.scheduler.idle()) {
      while (rig.clients.size() < 60 && (rig.scheduler.idle() || rig.random() % 40 == 0)) send_at_random(rig);
      if (rig.random() % 2000 == 0) rig.scheduler.flush_cache();
      Batch batch = rig.scheduler.next_batch();
      ASSERT_EQ(batch.segments.empty(), rig.scheduler.idle());
      expect_pages_apart(batch, rig);
      if (rig.random() % 30 == 0) *rig.clients[rig.random() % rig.clients.size()].cancel = true;
      const double seconds = rig.random() % 50 == 0 ? 3 : 0.01;
      resumed += batch.resumes ? 1 : 0;
      if (batch.unwanted && rig.random() % 2 == 0) {
        rig.model.run_until_pause(batch);
        rig.scheduler.pause(std::move(batch), seconds);
      } else {
        rig.scheduler.complete(rig.model.run(batch), seconds,
                               seed % 3 == 0 ? AfterStep{} : random_drafts(rig, accepted));
      }
    }
    for (const Client& client : rig.clients) client.expect_right_answers();
    EXPECT_LE(rig.model.widest_step, step_tokens);
    rig.expect_nothing_lost();
    std::ranges::transform(moves, rig.model.moves, moves.begin(), std::plus{});
  }
  EXPECT_GT(std::ranges::min(moves), 50);
  EXPECT_GT(resumed, 1000);
  EXPECT_GT(accepted, 10000);
}

TEST(Scheduler, SequencesThatOutgrowThePagesArePreemptedAndResume) {
  std::vector<size_t> rows;
  for (const PrefixPlan& prefixes : {PrefixPlan{}, PrefixPlan{true, 16, 8}}) {
    Rig rig(plan_of(2, 7, prefixes), 64);
    for (int i = 0; i < 2; ++i) rig.send(rig.extend({}, 300), 400);
    rig.finish();
    for (const Client& client : rig.clients) client.expect_right_answers();
    rows.push_back(rig.model.rows_computed);
  }
  // The newer one gives way at about 384 tokens. With the cache, it resumes from 256.
  EXPECT_GT(rows[0], 2 * 699 + 256);
  EXPECT_EQ(rows[1], rows[0] - 256);
}

TEST(Scheduler, ARetryAnEditAndAlternatingChatsLoseAtMost256Tokens) {
  Rig rig(plan_of(2, 24, {true, 80, 40}), 2048);  // the pages hold one chat at a time
  std::vector<std::vector<int32_t>> chats;
  for (int i = 0; i < 3; ++i) EXPECT_EQ(rig.cached_tokens_of(chats.emplace_back(rig.extend({}, 2000 + 24 * i))), 0);
  for (const std::vector<int32_t>& chat : chats) {
    for (const int common : {static_cast<int>(chat.size()), 1900, 1023, 300}) {
      const auto prompt = rig.extend(std::span(chat).first(common), common == std::ssize(chat) ? 0 : 50);
      EXPECT_NEAR(rig.cached_tokens_of(prompt), common - 128, 128);
    }
  }
  EXPECT_GT(rig.model.moves[StateMove::kPageFromRam], 0);
  rig.scheduler.flush_cache();
  EXPECT_EQ(rig.cached_tokens_of(chats[2]), 0);
}

TEST(Scheduler, TheNextTurnReusesWhatWasGenerated) {
  Rig rig(plan_of(1, 8, {true, 0, 4}), 512);
  std::vector<int32_t> chat = rig.extend({}, 100);
  rig.cached_tokens_of(chat, 450);
  for (const Event& event : rig.clients.back().events) chat.push_back(event.token->token);
  EXPECT_EQ(rig.cached_tokens_of(rig.extend(chat, 10)), 512);
}

TEST(Scheduler, RequestsThatArriveTogetherComputeTheirPrefixOnce) {
  Rig rig(plan_of(8, 64, {true, 0, 16}), 300);
  const std::vector<int32_t> shared = rig.extend({}, 1024);
  for (int i = 0; i < 100; ++i) rig.send(rig.extend(shared, 10), 1);
  rig.finish();
  EXPECT_EQ(rig.model.rows_computed, 1024 + 100 * 10);
}

TEST(Scheduler, AStreamKeepsAQuarterOfItsSpeedBesideALongPrompt) {
  constexpr double kTokenSeconds = 0.002;
  constexpr double kStepSeconds = 0.02;
  Rig rig(plan_of(3, 400), 8192);
  const Client& stream = rig.send({1}, 5000);
  rig.slice(kTokenSeconds, kStepSeconds);
  const Client& long_prompt = rig.send(rig.extend({}, 30'000), 1);
  double now = 0;
  for (double last_token = 0; long_prompt.events.empty();) {
    const size_t before = stream.events.size();
    now += rig.slice(kTokenSeconds, kStepSeconds);
    EXPECT_LT(now - last_token, 1);
    if (stream.events.size() > before) last_token = now;
  }
  EXPECT_GT(static_cast<double>(stream.events.size()), now / (kTokenSeconds + kStepSeconds) / 4);
  EXPECT_LT(now, 1.5 * 30'000 * kTokenSeconds);
  EXPECT_EQ(rig.model.widest_step, 8192);
  long_prompt.expect_right_answers();
}

TEST(Scheduler, AShortPromptPassesAPausedStep) {
  Rig rig(plan_of(3, 400, {true, 0, 64}), 8192);
  rig.send(rig.extend({}, 30'000), 1);
  Batch batch = rig.scheduler.next_batch();
  EXPECT_FALSE(rig.scheduler.others_wait());
  rig.model.run_until_pause(batch);
  rig.scheduler.pause(std::move(batch), kSliceSeconds);
  const Client& newcomer = rig.send(rig.extend({}, 100), 1);
  for (int step = 0; step < 3; ++step) rig.step(0.0005, 0.02);
  EXPECT_EQ(newcomer.events.size(), 1);
  rig.finish();
  for (const Client& client : rig.clients) client.expect_right_answers();
  rig.expect_nothing_lost();
}

TEST(Scheduler, APromptThatRunsAloneTakesWholeStepsThatItCanAbandon) {
  Rig rig(plan_of(2, 100), 8192);
  const Client& client = rig.send(rig.extend({}, 10'000), 1);
  const Batch batch = rig.scheduler.next_batch();
  EXPECT_EQ(batch.segments.at(0).tokens.size(), 8192);
  EXPECT_FALSE(batch.unwanted());
  *client.cancel = true;
  EXPECT_TRUE(batch.unwanted());
}

TEST(Scheduler, ALargeBatchTakesTurnsWithLaterRequests) {
  Rig rig(plan_of(1, 1), 64);
  for (int place = 0; place < 100; ++place) rig.send({.prompt = {1}, .sampling = {1}, .place_in_batch = place});
  for (int i = 0; i < 10; ++i) rig.step();
  const Client& later = rig.send({2}, 1);
  rig.step();
  EXPECT_TRUE(later.events.empty());
  rig.step();
  EXPECT_FALSE(later.events.empty());
}

TEST(Scheduler, ACancelledOrFailedRequestFreesItsPagesAndSparesTheRest) {
  Rig rig(plan_of(3, 3), 64);
  for (int i = 0; i < 3; ++i) rig.send({1, 2}, 10);
  rig.scheduler.next_batch();
  *rig.clients[0].cancel = true;
  rig.scheduler.complete(std::vector<Sample>{{{5, 0}}, {{-1, 0}}, {{6, 0}}}, kInstant);
  EXPECT_EQ(rig.clients[1].events.at(0).finish, Finish::kFailed);
  EXPECT_EQ(rig.scheduler.cache().available_pages(), 2);
  const Batch batch = rig.scheduler.next_batch();
  ASSERT_EQ(batch.segments.size(), 1);
  EXPECT_EQ(batch.segments[0].tokens[0], 6);
}

// Its mask is one word: how many tokens it has passed.
struct ScriptedConstraint : Constraint {
  [[nodiscard]] bool ready() const override { return is_ready; }
  [[nodiscard]] const std::string& problem() const override { return refusal; }
  [[nodiscard]] std::span<const uint32_t> allowed() const override {
    EXPECT_TRUE(is_ready);
    return {&passed, 1};
  }
  void advance(int32_t /*token*/) override {
    ++passed;
    is_ready = false;
  }

  bool is_ready = true;
  std::string refusal;
  uint32_t passed = 0;
};

// Two sequences have their first tokens, and the mask for the second one's next is not made yet.
struct ConstrainedRig : Rig {
  explicit ConstrainedRig(PrefixPlan prefixes, size_t prompt_tokens = 500) : Rig(plan_of(3, 12, prefixes), 1024) {
    send({1, 2}, 20);
    send({.prompt = extend({}, prompt_tokens), .sampling = {.max_new_tokens = 5}, .constraint = constraint});
    while (clients[1].events.empty()) step();
  }
  void finish_and_check() {
    while (!scheduler.idle()) {
      constraint->is_ready = true;
      step();
    }
    for (const Client& client : clients) client.expect_right_answers();
    expect_nothing_lost();
  }

  std::shared_ptr<ScriptedConstraint> constraint = std::make_shared<ScriptedConstraint>();
};

TEST(Scheduler, AMaskIsMadeWhileItsStepRuns) {
  ConstrainedRig rig({true, 16, 8});
  rig.send({.prompt = {3, 4, 5}, .sampling = {.max_new_tokens = 1}, .score_prompt_from = 1});
  for (uint32_t passed = 1; passed < 3; ++passed) {
    Batch batch = rig.scheduler.next_batch();
    ASSERT_TRUE(batch.lacks_masks);
    const std::vector<Sample> samples = rig.model.run(batch);
    rig.constraint->is_ready = true;
    rig.scheduler.add_masks(batch);
    for (size_t draw = 0; draw < batch.draws.size(); ++draw) ASSERT_EQ(batch.draws[draw].allowed.size(), draw == 1);
    EXPECT_EQ(batch.draws[1].allowed[0], passed);
    rig.scheduler.complete(samples, kInstant);
    EXPECT_EQ(rig.clients[1].events.size(), passed + 1);
  }
  rig.finish_and_check();
}

TEST(Scheduler, ALateMaskCostsItsSequenceTheStepAndHoldsUpOthersOnce) {
  ConstrainedRig rig({true, 16, 8});
  const size_t events_before = rig.clients[0].events.size();
  Batch late = rig.scheduler.next_batch();
  const std::vector<Sample> samples = rig.model.run(late);
  rig.scheduler.add_masks(late);
  rig.scheduler.complete(samples, kInstant);
  EXPECT_EQ(rig.clients[0].events.size(), events_before + 1);
  EXPECT_EQ(rig.clients[1].events.size(), 1);

  rig.constraint->is_ready = true;
  const Batch again = rig.scheduler.next_batch();
  EXPECT_EQ(again.segments.at(1).position, late.segments.at(1).position);
  EXPECT_EQ(again.draws.at(1).spec.seed, late.draws.at(1).spec.seed);
  EXPECT_EQ(again.draws.at(1).allowed.size(), 1);
  rig.scheduler.complete(rig.model.run(again), kInstant);

  const Batch without = rig.scheduler.next_batch();
  EXPECT_EQ(without.segments.size(), 1);
  rig.scheduler.complete(rig.model.run(without), kInstant);
  rig.finish_and_check();
}

TEST(Scheduler, AnAcceptedDraftsRowIsDrawnAgainWithItsOwnMask) {
  struct QuickConstraint final : ScriptedConstraint {
    void advance(int32_t /*token*/) override { is_ready = ++passed != 3; }
  };
  const auto constraint = std::make_shared<QuickConstraint>();
  Rig rig(plan_of(1, 2), 64);
  const Client& client = rig.send({.prompt = {1, 2}, .sampling = {.max_new_tokens = 9}, .constraint = constraint});
  const auto draft_rightly = [](std::span<const SteppedRows> stepped) {
    std::vector<int32_t> text(stepped[0].sequence->tokens().begin(), stepped[0].sequence->tokens().end());
    for (int i = 0; i < 4; ++i) stepped[0].sequence->drafts.push_back(text.emplace_back(successor(text)));
  };
  rig.scheduler.complete(rig.model.run(rig.scheduler.next_batch()), kInstant, {.follow = draft_rightly});
  const std::vector<Sample> samples = rig.model.run(rig.scheduler.next_batch());
  std::vector<std::pair<int, uint32_t>> redrawn;
  rig.scheduler.complete(samples, kInstant,
                         {.redraw = [&](int draw, std::span<const uint32_t> allowed) -> const Sample& {
                           redrawn.emplace_back(draw, allowed[0]);
                           return samples.at(draw);
                         }});
  // The mask after the third token is late, so the other drafts are taken back.
  EXPECT_EQ(redrawn, (std::vector<std::pair<int, uint32_t>>{{1, 2}}));
  EXPECT_EQ(client.events.size(), 3);
  constraint->is_ready = true;
  rig.finish();
  client.expect_right_answers();
}

TEST(Scheduler, OnlyRequestsWithTheSameSaltSharePrefixes) {
  Rig rig(plan_of(4, 32, {.enabled = true}), 1024);
  const std::vector<int32_t> prompt = rig.extend({}, 2 * kPageTokens + 1);
  const auto send = [&](const char* salt) -> Client& {
    return rig.send({.prompt = prompt, .sampling = {.max_new_tokens = 1}, .cache_salt = salt});
  };
  const std::array first{&send(""), &send("a"), &send("b")};
  rig.finish();
  for (const Client* client : first) EXPECT_EQ(client->events.at(0).cached_tokens, 0);
  const Client& same = send("a");
  const Client& other = send("c");
  rig.finish();
  EXPECT_EQ(same.events.at(0).cached_tokens, 2 * kPageTokens);
  EXPECT_EQ(other.events.at(0).cached_tokens, 0);
  rig.expect_nothing_lost();
}

TEST(Scheduler, ALongPrefillLogsItsProgress) {
  Rig rig(plan_of(1, 8), 100);
  const CapturedLog log;
  const Client& client = rig.send(rig.extend({}, 400), 1);
  while (!rig.scheduler.idle()) rig.step(0, 4);
  EXPECT_NE(log.text().find("200 of 400 tokens (50%), at 25 tokens/s; about 8 s to go"), std::string::npos);
  EXPECT_EQ(client.events.at(0).prefill_seconds, 16);
}

TEST(Scheduler, AStepThatTakesASnapshotDoesNotRunAheadOfItsMask) {
  ConstrainedRig rig({true, 16, 8}, 511);
  const Batch batch = rig.scheduler.next_batch();
  EXPECT_EQ(batch.segments.size(), 1);
  rig.scheduler.complete(rig.model.run(batch), kInstant);
  rig.finish_and_check();
}

TEST(Scheduler, AStepWithMoreDrawsThanKeptLogitsNeverLacksMasks) {
  ConstrainedRig rig({true});
  rig.send({.prompt = rig.extend({}, kSampledRows), .sampling = {.max_new_tokens = 1}, .score_prompt_from = 1});
  const Batch batch = rig.scheduler.next_batch();
  ASSERT_GT(batch.draws.size(), kSampledRows);
  EXPECT_FALSE(batch.lacks_masks);
  rig.scheduler.complete(rig.model.run(batch), kInstant);
  EXPECT_EQ(rig.clients[1].events.size(), 1);
  rig.finish_and_check();
}

TEST(Scheduler, AConstraintThatFailsDuringAStepGivesNoMoreTokens) {
  ConstrainedRig rig({true});
  Batch batch = rig.scheduler.next_batch();
  const std::vector<Sample> samples = rig.model.run(batch);
  rig.constraint->refusal = "dead end";
  rig.constraint->is_ready = true;
  rig.scheduler.add_masks(batch);
  rig.scheduler.complete(samples, kInstant);
  rig.finish();
  rig.clients[0].expect_right_answers();
  ASSERT_EQ(rig.clients[1].events.size(), 2);
  EXPECT_EQ(rig.clients[1].events[1].finish, Finish::kRefused);
  rig.expect_nothing_lost();
}

TEST(Scheduler, StopTokensAreBarredUntilTheLeastLength) {
  Rig rig(plan_of(1, 1), 64);
  const Client& client = rig.send({.prompt = {1}, .sampling = {.min_new_tokens = 1, .stop_token_ids = {9}}});
  EXPECT_EQ(rig.scheduler.next_batch().draws.at(0).edits.at(0).apply(3), -INFINITY);
  rig.scheduler.complete(std::vector<Sample>{{{4, 0}}}, kInstant);
  EXPECT_TRUE(rig.scheduler.next_batch().draws.at(0).edits.empty());
  rig.scheduler.complete(std::vector<Sample>{{{9, 0}}}, kInstant);
  EXPECT_EQ(client.events.back().finish, Finish::kStopToken);
  EXPECT_TRUE(rig.scheduler.idle());
}

}  // namespace
}  // namespace tandem::test
