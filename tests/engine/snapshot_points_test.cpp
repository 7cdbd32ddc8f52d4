// The prefix cache with recurrent state, and few snapshots of it.

#include "engine/rig.h"

namespace tandem::test {
namespace {

using Tokens = std::vector<int32_t>;

constexpr int32_t kEndOfTurn = kVocabulary;  // which the model never says

class RecurrentPrefixes : public testing::Test {
 protected:
  static constexpr int kSnapshots = 24;

  Tokens with_turn(const Tokens& chat, size_t tokens) {
    Tokens longer = rig.extend(chat, tokens);
    longer.push_back(kEndOfTurn);
    return longer;
  }
  // Opens the assistant's turn, and appends its answer. Returns how many of the first `common` tokens were computed.
  int ask(Tokens& chat, size_t common, int new_tokens = 1) {
    chat.insert(chat.end(), {1, 2, 3, 4, 5});
    const Client& client = rig.send({chat, {.max_new_tokens = new_tokens, .stop_token_ids = {kEndOfTurn}}});
    rig.finish();
    client.expect_right_answers();
    for (const Event& event : client.events) chat.push_back(event.token->token);
    return static_cast<int>(common) - client.events.at(0).cached_tokens;
  }
  int ask_once(Tokens chat, size_t common) { return ask(chat, common); }

  Rig rig{plan_of(4, 2000, {.enabled = true, .snapshots = kSnapshots, .recurrent = true}), 4096};
};

TEST_F(RecurrentPrefixes, AgentsTakeTurnsRetryAndEditWithinABlock) {
  std::array chats{with_turn(with_turn({}, 9000), 3000), with_turn(with_turn({}, 15'000), 100)};
  std::array<size_t, 2> common{};
  for (int turn = 0; turn < 24; ++turn) {
    SCOPED_TRACE(turn);
    Tokens& chat = chats[turn % 2];
    const Tokens before = chat;
    chat = with_turn(chat, 1 + rig.random() % 3000);
    const Tokens asked = chat;
    EXPECT_LE(ask(chat, common[turn % 2], 1 + static_cast<int>(rig.random() % 1500)), kSnapshotTokens);
    if (turn % 3 == 0) {
      EXPECT_LE(ask_once(asked, asked.size() + 5), kSnapshotTokens) << "a retry";
    } else if (turn % 3 == 1) {
      EXPECT_LE(ask_once(with_turn(before, 40), before.size()), kSnapshotTokens) << "an edit";
    }
    // The template drops the reasoning with its opening tag, or writes the answer's end differently, or keeps it all.
    const size_t kept[] = {asked.size() + 3, std::max(asked.size(), chat.size() - 20), chat.size() - 1};
    chat.resize(common[turn % 2] = kept[rig.random() % 3]);
    chat = with_turn(chat, rig.random() % 400);
  }
  rig.expect_nothing_lost();
}

TEST_F(RecurrentPrefixes, AnotherConversationStartsAfterTheSystemPrompt) {
  const Tokens system = with_turn({}, 5000);
  ask_once(with_turn(with_turn(with_turn(system, 700), 700), 700), 0);
  EXPECT_LE(ask_once(with_turn(system, 700), system.size()), kSnapshotTokens);
}

TEST_F(RecurrentPrefixes, APrefixThatNoTurnEndsIsComputedTwiceAtMost) {
  const Tokens shared = rig.extend({}, 24 * size_t{kSnapshotTokens});
  for (int i = 0; i < 20; ++i) rig.send(rig.extend(shared, 600), 1);
  rig.finish();
  for (const Client& client : rig.clients) client.expect_right_answers();
  EXPECT_EQ(rig.model.rows_computed, 2 * shared.size() + size_t{20} * 600);
}

TEST_F(RecurrentPrefixes, ALongAnswerSparesOtherConversations) {
  Tokens idle = with_turn({}, 3000);
  ask(idle, 0, 600);
  Tokens busy = with_turn({}, 100);
  ask(busy, 0, 2 * kSnapshots * kSnapshotTokens);
  EXPECT_LE(ask_once(with_turn(idle, 10), idle.size() - 1), kSnapshotTokens);
}

TEST_F(RecurrentPrefixes, AnEditFarBackFindsASnapshotNearby) {
  Tokens chat;
  for (int turn = 0; turn < 4 * kSnapshots; ++turn) ask(chat = with_turn(chat, 700), 0, 60);
  for (const size_t common : {60'000, 40'000, 20'000})
    EXPECT_LE(ask_once(rig.extend(std::span(chat).first(common), 10), common), 12'000) << common;
}

TEST_F(RecurrentPrefixes, ALongPromptTakesFewSnapshots) {
  ask_once(with_turn({}, 50'000), 0);
  EXPECT_EQ(kSnapshots - rig.scheduler.cache().free_pages_ram_pages_and_snapshots()[2], 50'000 / 8192 + 1);
}

}  // namespace
}  // namespace tandem::test
