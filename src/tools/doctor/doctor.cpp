#include "tools/doctor/doctor.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "backend/pinning.h"
#include "base/cgroup.h"
#include "base/error.h"
#include "base/numa.h"
#include "net/http_client.h"
#include "tools/doctor/diagnosis.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr int kFindingsVersion = 1;
constexpr std::array kVerdictNames{"ok", "warning", "failure"};

// The file's first line that starts with `start`, or an empty string.
std::string read_line(const fs::path& file, std::string_view start = "") {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(start)) return line;
  }
  return "";
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code missing;
  return {fs::directory_iterator(folder, missing), fs::directory_iterator()};
}

std::optional<size_t> limit_of(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return std::nullopt;
  return limit.rlim_cur;
}

void gather_gpus(MachineFacts& facts) {
  const fs::path devices = "/sys/bus/pci/devices";
  facts.cuda = gather_gpu_facts();
  facts.nvidia_card =
      fs::exists("/dev/nvidiactl") || std::ranges::any_of(entries_of(devices), [](const fs::path& device) {
        return read_line(device / "vendor") == "0x10de" && read_line(device / "class").starts_with("0x03");
      });
  for (const GpuFact& gpu : facts.cuda.gpus) {
    const size_t lanes = read_number(devices / gpu.pci_address / "current_link_width").value_or(0);
    const size_t most = read_number(devices / gpu.pci_address / "max_link_width").value_or(0);
    // Virtual machines report 0 or 255.
    facts.links.push_back(lanes > 0 && most <= 16 ? PcieLink{static_cast<int>(lanes), static_cast<int>(most)}
                                                  : PcieLink{});
  }
}

void gather_processors(MachineFacts& facts) {
  facts.cpu_kernels = cpu::choose_kernels("auto").name;
  facts.processor_has_amx = read_line("/proc/cpuinfo", "flags").find(" amx_bf16") != std::string::npos;
  facts.usable = usable_machine();
  facts.online_processors = static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  const auto has_processors = [](const fs::path& node) { return !read_line(node / "cpulist").empty(); };
  facts.online_nodes = std::max<int>(1, std::ranges::count_if(entries_of("/sys/devices/system/node"), has_processors));
  std::set<size_t> sockets;
  for (const fs::path& processor : entries_of("/sys/devices/system/cpu")) {
    if (const auto socket = read_number(processor / "topology/physical_package_id")) sockets.insert(*socket);
  }
  facts.sockets = std::max<int>(1, sockets.size());
  facts.numa_balancing = read_number("/proc/sys/kernel/numa_balancing").value_or(0) != 0;
}

// Places some memory on each node as `serve` places the experts, and sees where it lands.
void gather_placement(MachineFacts& facts) {
  constexpr size_t kTrialBytes = size_t{64} << 20;
  if (numa_node_count() < 2) return;
  facts.may_bind_memory = may_bind_memory();
  std::vector<Buffer> memory;
  std::vector<NodeRegion> regions;
  for (const WorkerGroup& group : choose_workers(facts.usable, {}, {}))
    regions.push_back({{memory.emplace_back(allocate_host(kTrialBytes, group.node)).get(), kTrialBytes}, group});
  touch_first(regions);
  facts.misplaced_share = misplaced_share(regions);
}

void gather_memory(MachineFacts& facts) {
  facts.total_ram = read_number("/proc/meminfo", "MemTotal:").value_or(0) * 1024;
  if (const size_t left = container_ram_left(); left < facts.total_ram) facts.container_ram_left = left;
  facts.available_ram = available_ram();
  // Usage changes between the two readings. If they are within 2%, the container's limit is what bounds the free RAM.
  if (facts.container_ram_left && *facts.container_ram_left < facts.available_ram + facts.available_ram / 50)
    facts.available_ram = *facts.container_ram_left;
  const std::string modes = read_line("/sys/kernel/mm/transparent_hugepage/enabled");
  if (const size_t chosen = modes.find('['); chosen != std::string::npos)
    facts.huge_pages = modes.substr(chosen + 1, modes.find(']') - chosen - 1);
  facts.locked_memory_limit = limit_of(RLIMIT_MEMLOCK);
  facts.address_space_limit = limit_of(RLIMIT_AS);
  facts.strict_overcommit = read_number("/proc/sys/vm/overcommit_memory") == 2;
  facts.wsl = runs_under_wsl();
}

// Only a cap below a few gigabytes is found, as pinning more would take long.
std::optional<size_t> find_pinning_cap(Backend& gpu, size_t available_ram) {
  const size_t enough = std::min(size_t{4} << 30, available_ram / 4);
  std::vector<Buffer> pieces;
  for (size_t bytes = 0; bytes < enough; bytes += kPinnedPieceBytes) {
    if (!pieces.emplace_back(gpu.try_allocate_mapped(kPinnedPieceBytes))) return bytes;
  }
  return std::nullopt;
}

void measure(MachineFacts& facts) {
  const bool gpu = !facts.cuda.gpus.empty() && facts.cuda.gpus.front().compiled_for;
  const EngineOptions options{.device = gpu ? DeviceChoice::kAuto : DeviceChoice::kCpu};
  try {
    Hardware hardware(options);
    hardware.connect(options);
    if (hardware.has_gpus())
      facts.pinning_cap = find_pinning_cap(*hardware.stations().front().gpu, facts.available_ram);
    facts.rates = measure_bare_machine(hardware, Format::kBf16);
  } catch (const Error& error) {
    facts.rates_failure = error.what();
  }
}

void print_text(const std::vector<Finding>& findings) {
  for (const Finding& finding : findings) {
    fmt::print("{:<9}{:<15}{}.\n", kVerdictNames[finding.verdict], finding.check, finding.text);
    if (!finding.remedy.empty()) fmt::print("{:<24}{}.\n", "", finding.remedy);
  }
}

void print_json(const std::vector<Finding>& findings, bool healthy) {
  using Json = nlohmann::ordered_json;
  Json json{{"version", kFindingsVersion}, {"healthy", healthy}};
  for (const Finding& finding : findings) {
    json["findings"].push_back({{"check", finding.check},
                                {"verdict", kVerdictNames[finding.verdict]},
                                {"text", finding.text},
                                {"remedy", finding.remedy}});
  }
  fmt::print("{}\n", json.dump(2, ' ', false, Json::error_handler_t::replace));
}

}  // namespace

bool run_doctor(bool json) {
  MachineFacts facts{.http_obstacle = http_obstacle()};
  gather_gpus(facts);
  gather_processors(facts);
  gather_placement(facts);
  gather_memory(facts);
  measure(facts);
  const std::vector<Finding> findings = diagnose(facts);
  const bool healthy = std::ranges::count(findings, Finding::kFailure, &Finding::verdict) == 0;
  if (json) {
    print_json(findings, healthy);
  } else {
    print_text(findings);
  }
  return healthy;
}

}  // namespace tandem
