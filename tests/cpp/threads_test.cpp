#include "runtime/cpu/threads.h"

#include <atomic>

#include "support.h"

namespace ng::cpu {
namespace {

bool visits_each_row_once(int64_t rows, int64_t cols) {
  std::vector<std::atomic<int>> visits(rows);
  parallel_rows(rows, cols, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) ++visits.at(row);
  });
  return std::ranges::all_of(visits, [](const std::atomic<int>& count) { return count == 1; });
}

TEST(Threads, VisitEachRowOnce) {
  for (const int64_t rows : {0, 1, 17, 16385}) {
    for (const int64_t cols : {0, 1, 1000, 1 << 20}) {
      EXPECT_TRUE(visits_each_row_once(rows, cols)) << rows << " by " << cols;
    }
  }
}

TEST(Threads, PassAnErrorToTheCaller) {
  EXPECT_TRUE(fails(Fault::kInvalidArgument, {"task 41"},
                    [] { parallel_for(100, [](int64_t task) { require(task != 41, "task {}", task); }); }));
}

TEST(Threads, WorkInTheChildOfAProcessThatUsedThem) {
  ASSERT_TRUE(visits_each_row_once(1000, 1000));
  EXPECT_TRUE(holds_in_child([] { return visits_each_row_once(1000, 1000); }));
}

}  // namespace
}  // namespace ng::cpu
