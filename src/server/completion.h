#pragma once

#include <climits>
#include <optional>
#include <vector>

#include "chat/parsers/answer_parser.h"
#include "chat/parsers/detokenizer.h"
#include "engine/generator.h"
#include "server/protocols/field.h"
#include "server/served_model.h"

namespace tandem::server {

inline constexpr int kMaxSequences = 4096;  // in one request: its prompts times n
inline constexpr int kUntilContextEnds = INT_MAX;

// The one request that every protocol translates to: a prompt, and how to continue it.
struct Completion {
  // Its stop_token_ids are only the client's. Its max_new_tokens is only a default, cut to what the context leaves.
  Request request;
  std::optional<int> max_new_tokens;  // the client's own, which has to fit
  bool ignore_eos = false;
  int samples = 1;
  bool reports_logprobs = false;
  OutputOptions output;
  std::optional<GrammarSource> grammar;
  std::optional<AnswerParser> parser;  // of a chat
  std::string id;                      // by which it can be aborted
};

// Overrides what `options` sets of the sampling and stop fields that all protocols spell alike.
void read_sampling(const Field& options, Completion& completion);

// What a request starts from: `sampling`, the route's own defaults, under those of --preferred-sampling-params.
Completion default_completion(const ServedModel& model, const SamplingParams& sampling = {});
// Throws Error for a key or a value that no request could use.
void check_preferred_sampling(const ServedModel& model);

// Requests share cached prefixes only if they agree in both of these.
std::string read_cache_salt(const Field& cache_salt, const Field& extra_key);

// The grammar that `options` asks for, of an output that has no reasoning.
void read_grammar(const Field& options, Completion& completion);

// The id that a client gave its request, if it did.
std::optional<std::string> read_request_id(const Field& id);

// Throws BadRequest if `object` asks for a feature that Tandem lacks, and without which the answer would differ.
void refuse_unsupported(const Field& object, const ServedModel& model);

// Whether `prompts` is a list of prompts, each a string or a list of token ids, rather than one such prompt.
bool is_batch(const Field& prompts);
std::vector<Field> split_prompts(const Field& prompts);
std::vector<int32_t> read_prompt(const Field& prompt, const ServedModel& model);

}  // namespace tandem::server
