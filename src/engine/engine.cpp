#include "engine/engine.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "backend/gpu.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "engine/activity_meter.h"
#include "engine/archive/popular_experts.h"
#include "engine/archive/prefix_archive.h"
#include "engine/drafts/drafter.h"
#include "engine/scheduler/scheduler.h"

namespace tandem {
namespace {

constexpr double kActivitySeconds = 0.25;  // from one reading to the next
// How long a request's prefix may be brought from disk between two steps: a share of the step's time, and a minimum.
constexpr double kRestoringPerStep = 0.4;
constexpr double kLeastRestoringSeconds = 0.005;
constexpr int kStepsBetweenTrims = 32;

std::optional<PrefixFolder> open_prefix_folder(const EngineOptions& options) {
  if (!options.prefix_dir) return std::nullopt;
  if (!options.prefix_cache || options.deterministic) {
    fail("--prefix-cache-dir has nothing to keep with {}; drop one of them",
         options.prefix_cache ? "--enable-deterministic-inference" : "--disable-radix-cache");
  }
  return PrefixFolder(*options.prefix_dir, options.prefix_disk_bytes);
}

class Engine final : public Generator {
 public:
  Engine(const EngineOptions& options, FatalHandler on_fatal)
      : on_fatal_(std::move(on_fatal)),
        slice_seconds_(options.prefill_slice_seconds),
        prefix_folder_(open_prefix_folder(options)),
        instance_(
            options, open_model(options), [this](const std::string& reason) { report(reason); }, {},
            [this](const DeclaredModel& model) {
              return prefix_folder_ ? read_popular_experts(*prefix_folder_, model) : std::vector<float>();
            }),
        scheduler_(instance_.plan(), instance_.info().step_tokens),
        drafter_(instance_, options),
        thread_([this](const std::stop_token& stop) { serve(stop); }) {}

  [[nodiscard]] const ModelInfo& info() const override { return instance_.info(); }

  CancelFlag submit(Request request, EventSink sink) override {
    auto cancel = std::make_shared<std::atomic<bool>>(false);
    const std::lock_guard lock(mutex_);
    arrivals_.push_back({std::move(request), std::move(sink), cancel});
    arrived_.notify_one();
    return cancel;
  }

  [[nodiscard]] EngineStats stats() const override {
    const std::lock_guard lock(mutex_);
    EngineStats stats = stats_;
    stats.waiting += static_cast<int>(arrivals_.size());
    stats.seconds_in_step = instance_.seconds_in_step();
    return stats;
  }

  Activity activity() override {
    const std::lock_guard lock(mutex_);
    if (floor_ == FloorState::kUnwanted) {
      floor_ = FloorState::kWanted;
      arrived_.notify_one();
    }
    return activity_;
  }

  void flush_cache() override {
    const std::lock_guard lock(mutex_);
    flush_wanted_ = true;
    arrived_.notify_one();
  }

 private:
  enum class FloorState : uint8_t { kUnwanted, kWanted, kTried };

  struct Arrival {
    Request request;
    EventSink sink;
    CancelFlag cancel;
  };

  std::unique_ptr<PrefixArchive> open_archive() {
    if (!prefix_folder_) return nullptr;
    if (!instance_.plan().prefixes.enabled) {
      log::warning("--prefix-cache-dir has no effect, as no prefix is reused");
      return nullptr;
    }
    scheduler_.set_on_end([this](const Sequence& sequence) {
      archive_->save(sequence.lease.salt(), sequence.tokens().first(sequence.computed), sequence.prompt_tokens());
    });
    return std::make_unique<PrefixArchive>(*prefix_folder_, instance_, scheduler_, [this] {
      const std::lock_guard lock(mutex_);
      arrived_.notify_one();
    });
  }

  // Sleeps while there is nothing to do.
  void take_arrivals(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    if (scheduler_.idle()) {
      arrived_.wait(lock, stop, [&] {
        return !arrivals_.empty() || flush_wanted_ || floor_ == FloorState::kWanted ||
               (archive_ && archive_->has_errands());
      });
      if (arrivals_.empty() && restoring_.empty() && floor_ == FloorState::kWanted) {
        floor_ = FloorState::kTried;
        lock.unlock();
        measure_floor();
        lock.lock();
      }
      free_since_ = monotonic_seconds();
    }
    if (std::exchange(flush_wanted_, false)) {
      scheduler_.flush_cache();
      if (archive_) archive_->flush();
    }
    std::vector<Arrival> arrivals = std::exchange(arrivals_, {});
    lock.unlock();
    for (Arrival& arrival : arrivals) {
      if (archive_ && archive_->restore(arrival.request, arrival.cancel)) {
        restoring_.push_back(std::move(arrival));
      } else {
        schedule(arrival);
      }
    }
  }

  void schedule(Arrival& arrival) {
    scheduler_.add(std::move(arrival.request), std::move(arrival.sink), std::move(arrival.cancel));
  }

  void schedule_restored(size_t count) {
    for (; count > 0; --count, restoring_.pop_front()) schedule(restoring_.front());
  }

  void serve_archive() {
    archive_->run_errands(std::max(kRestoringPerStep * std::exchange(step_seconds_, 0), kLeastRestoringSeconds));
    schedule_restored(archive_->take_restored());
  }

  void fail_all(const std::string& reason) {
    for (const Arrival& arrival : std::exchange(restoring_, {})) {
      if (!*arrival.cancel) arrival.sink({.finish = Finish::kFailed, .error = reason});
      *arrival.cancel = true;  // which stops the reading
    }
    scheduler_.fail_all(reason);
  }

  void step() {
    Batch batch = scheduler_.next_batch();
    update_stats();
    if (batch.segments.empty()) {
      if (!scheduler_.idle()) std::this_thread::sleep_for(std::chrono::microseconds(500));
      return;
    }
    const double start = monotonic_seconds();
    if (batch.unwanted) {
      batch.should_pause = [this, start, others_wait = scheduler_.others_wait() || !restoring_.empty()] {
        const std::lock_guard lock(mutex_);
        return monotonic_seconds() - start >= slice_seconds_ && (others_wait || !arrivals_.empty());
      };
    }
    std::span<const Sample> samples = instance_.run(batch);
    const bool paused = instance_.paused();
    if (batch.lacks_masks && !paused) {
      scheduler_.add_masks(batch);
      samples = instance_.draw(batch);
    }
    const double end = monotonic_seconds();
    step_seconds_ = end - start;
    meter_.count_step(batch, paused, end - start, start - std::exchange(free_since_, end));
    if (paused) {
      scheduler_.pause(std::move(batch), end - start);
      ++pauses_;
    } else {
      const DraftTotals before = drafter_.totals();
      scheduler_.complete(samples, end - start, drafter_.after(batch));
      const DraftTotals& now = drafter_.totals();
      meter_.take_back(static_cast<int>(now.checked - before.checked - (now.accepted - before.accepted)));
    }
    if (instance_.plan().borrowed_pages > 0 && ++steps_ % kStepsBetweenTrims == 0) return_pages();
    update_stats();
  }

  // What one call moves to RAM, the next gives back to the expert cache.
  void return_pages() {
    if (!scheduler_.pending_moves().empty()) return;
    const std::vector<bool> held = scheduler_.cache().held_pages();
    for (Rank& rank : instance_.ranks()) rank.runner().gpu_pool().release_pages(held);
    scheduler_.cache().trim(instance_.plan().own_pages(), instance_.plan().usual_pages, scheduler_.pending_moves());
  }

  // The probes take memory that no plan has set aside, and serving does not depend on them.
  void measure_floor() {
    try {
      meter_.measure_floor();
    } catch (const Error& error) {
      log::warning("The live view has no floor: {}", error.what());
    }
  }

  void update_activity() {
    if (!scheduler_.idle() && monotonic_seconds() < activity_read_ + kActivitySeconds) return;
    Activity activity = meter_.read();
    activity_read_ = monotonic_seconds();
    const std::lock_guard lock(mutex_);
    activity_ = std::move(activity);
  }

  void update_stats() {
    const ExpertTotals experts = instance_.expert_totals();
    const PrefixCache& prefixes = scheduler_.cache();
    const std::lock_guard lock(mutex_);
    stats_ = {.running = scheduler_.running(),
              .waiting = scheduler_.waiting() + static_cast<int>(restoring_.size()),
              .used_tokens = info().pool_tokens - prefixes.available_pages() * kPageTokens,
              .idle_prefix_tokens = prefixes.idle_pages() * kPageTokens,
              .ram_prefix_tokens = prefixes.pages_in_ram() * kPageTokens,
              .expert_hit_bytes = experts.traffic.used_bytes - experts.traffic.missed_bytes,
              .expert_cpu_bytes = experts.cpu_bytes,
              .expert_pcie_bytes = experts.traffic.missed_bytes - experts.cpu_bytes,
              .expert_admitted_bytes = experts.admitted_bytes,
              .expert_cached_bytes = experts.cached_bytes,
              .expert_disk_bytes = experts.traffic.disk_bytes,
              .expert_guesses = experts.traffic.guesses,
              .right_expert_guesses = experts.traffic.right_guesses,
              .prefill_pauses = pauses_,
              .drafts = drafter_.totals()};
  }

  void serve(const std::stop_token& stop) {
    instance_.pin_caller();
    std::optional<std::string> failure;
    for (bool last = false; !last;) {
      last = stop.stop_requested();
      take_arrivals(stop);
      try {
        if (failure || last) {
          fail_all(failure.value_or("the server is stopping"));
          if (archive_ && !failure) archive_->finish_saving();
          continue;
        }
        if (archive_) serve_archive();
        step();
        update_activity();
      } catch (const std::exception& error) {
        failure = error.what();
        if (archive_) archive_->close();
        fail_all(*failure);
        report(*failure);
      }
    }
    if (archive_) archive_->close();
  }

  void report(const std::string& reason) {
    if (!reported_.exchange(true)) on_fatal_(reason);
  }

  FatalHandler on_fatal_;
  double slice_seconds_;
  std::atomic<bool> reported_{false};
  std::optional<PrefixFolder> prefix_folder_;
  Instance instance_;
  Scheduler scheduler_;
  Drafter drafter_;
  std::deque<Arrival> restoring_;  // whose prefixes the archive is looking for
  double step_seconds_ = 0;
  ActivityMeter meter_{instance_};
  double pauses_ = 0;
  int64_t steps_ = 0;
  double free_since_ = 0;  // the end of the last step, or of sleep
  double activity_read_ = 0;
  mutable std::mutex mutex_;
  std::condition_variable_any arrived_;
  std::vector<Arrival> arrivals_;
  bool flush_wanted_ = false;
  FloorState floor_ = FloorState::kUnwanted;
  EngineStats stats_;
  Activity activity_ = meter_.read();
  std::unique_ptr<PrefixArchive> archive_ = open_archive();  // its threads use mutex_ and arrived_
  std::jthread thread_;
};

}  // namespace

bool will_use_gpu(const EngineOptions& options) {
  if (options.device == DeviceChoice::kCpu) return false;
  if (options.ranks > 1) expect_several_ranks();
  const auto obstacle = gpu_obstacle();
  if (obstacle && options.device == DeviceChoice::kCuda) {
    fail("--device cuda cannot work: {}; mend that, or use --device cpu", *obstacle);
  }
  return !obstacle;
}

int rank_count(const EngineOptions& options) {
  return options.device == DeviceChoice::kCpu || will_use_gpu(options) ? options.ranks : 1;
}

std::unique_ptr<Generator> start_engine(const EngineOptions& options, FatalHandler on_fatal) {
  return std::make_unique<Engine>(options, std::move(on_fatal));
}

}  // namespace tandem
