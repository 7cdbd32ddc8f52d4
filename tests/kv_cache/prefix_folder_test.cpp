#include "kv_cache/prefix_folder.h"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <set>
#include <vector>

#include "base/error.h"
#include "support/temp_folder.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

class Folder : public testing::Test {
 protected:
  static constexpr size_t kBytes = 1000;
  static constexpr size_t kFileBytes = kBytes + 24;

  static std::vector<std::byte> contents(int seed) {
    std::vector<std::byte> bytes(kBytes);
    for (size_t i = 0; i < kBytes; ++i) bytes[i] = static_cast<std::byte>(i * 7 + seed);
    return bytes;
  }
  static PrefixFolder::Time second(int count) {
    static const auto start = PrefixFolder::Time::clock::now();
    return start + std::chrono::seconds(count);
  }
  static std::set<std::string> names(const PrefixFolder& folder) {
    std::set<std::string> found;
    for (const auto& entry : fs::directory_iterator(folder.path())) found.insert(entry.path().filename());
    return found;
  }

  test::TempFolder parent;
  std::vector<std::byte> buffer = std::vector<std::byte>(kBytes);
};

TEST_F(Folder, AnyChangedByteOrLengthMakesAFileAbsent) {
  PrefixFolder folder(parent.path(), 1 << 20);
  for (size_t at = 0; at < kFileBytes; at += at < 32 ? 1 : 199) {
    ASSERT_TRUE(folder.write("a", contents(1), second(0)));
    ASSERT_TRUE(folder.read("a", buffer));
    ASSERT_EQ(buffer, contents(1));
    std::fstream file(folder.path() / "a", std::ios::in | std::ios::out | std::ios::binary);
    const int old = file.seekg(static_cast<std::streamoff>(at)).get();
    file.seekp(static_cast<std::streamoff>(at)).put(static_cast<char>(old ^ 1)).flush();
    EXPECT_FALSE(folder.read("a", buffer)) << at;
    EXPECT_FALSE(folder.touch("a", second(0))) << "it must go, to be written anew";
  }
  for (const size_t size : {size_t{0}, kFileBytes - 1, kFileBytes + 1}) {
    ASSERT_TRUE(folder.write("a", contents(1), second(0)));
    fs::resize_file(folder.path() / "a", size);
    EXPECT_FALSE(folder.read("a", buffer)) << size;
  }
  ASSERT_TRUE(folder.write("a", contents(1), second(0)));
  fs::rename(folder.path() / "a", folder.path() / "b");
  EXPECT_FALSE(folder.read("b", buffer));
}

TEST_F(Folder, TheLeastRecentlyUsedGoAndNeverForAnOlderOne) {
  PrefixFolder folder(parent.path(), 3 * kFileBytes);
  for (const int time : {1, 2, 3}) ASSERT_TRUE(folder.write(std::to_string(time), contents(time), second(time)));
  ASSERT_TRUE(folder.touch("1", second(4)));
  EXPECT_TRUE(folder.write("5", contents(5), second(5)));
  EXPECT_FALSE(folder.write("0", contents(0), second(0)));
  EXPECT_EQ(names(folder), (std::set<std::string>{"1", "3", "5"}));
  EXPECT_EQ(names(PrefixFolder(parent.path(), kFileBytes)), std::set<std::string>{"5"});
}

TEST_F(Folder, TwoWritersShareTheLimit) {
  PrefixFolder first(parent.path(), 64 * kFileBytes);
  PrefixFolder other(parent.path(), 64 * kFileBytes);
  for (int time = 0; time < 300; ++time) {
    ASSERT_TRUE((time % 3 == 0 ? first : other).write(std::to_string(time), contents(time), second(time)));
    ASSERT_LE(names(first).size(), 64 + 64 / 16);
  }
}

TEST_F(Folder, AWriteThatFailsHalfWayLeavesNothing) {
  PrefixFolder folder(parent.path(), 1 << 20);
  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit small{kBytes / 2, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  EXPECT_THROW(folder.write("a", contents(1), second(0)), Error);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &usual), 0);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(names(folder).empty());
  EXPECT_TRUE(folder.write("a", contents(1), second(0)));
}

}  // namespace
}  // namespace tandem
