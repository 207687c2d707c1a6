#include "runtime/program.h"

#include <cstring>
#include <random>
#include <span>

#include "support.h"

namespace ng {
namespace {

constexpr uint8_t kGarbage = 0xEE;
using Bytes = std::vector<uint8_t>;

// Appends a step that hands the bytes of `tensor` to `body`.
void touch(Program& program, const Tensor& tensor, const std::function<void(std::span<uint8_t>)>& body) {
  Arguments<uint8_t*> args;
  args.bind(*args, tensor);
  program.call(args,
               [body, size = static_cast<size_t>(tensor.numel())](uint8_t* data) { body({data, size}); });
}

void fill(Program& program, const Tensor& tensor, uint8_t value) {
  touch(program, tensor, [=](std::span<uint8_t> bytes) { std::ranges::fill(bytes, value); });
}

void expect_filled(Program& program, const Tensor& tensor, uint8_t value) {
  touch(program, tensor, [=](std::span<uint8_t> bytes) {
    EXPECT_EQ(std::ranges::count(bytes, value), std::ssize(bytes)) << "in buffer " << tensor.buffer;
  });
}

Tensor bytes(Program& program, int64_t count) { return program.temporary(DType::kUInt8, {count}); }

// The memory of one run of a finished program. It starts as garbage, and must not be overrun.
class Memory {
 public:
  explicit Memory(const Program& program, std::vector<void*> given = {}) : slots_(std::move(given)) {
    for (const Tensor& output : program.outputs()) allocate(output.numel());
    allocate(program.saved_bytes());
    allocate(program.workspace_bytes());
  }

  void run(const Program& program) {
    program.run(slots_, nullptr);
    for (const Bytes& block : blocks_) EXPECT_EQ(block.back(), kGarbage);
  }

  const Bytes& output(int index) const { return blocks_.at(index); }
  void spoil_workspace() { std::ranges::fill(blocks_.back(), kGarbage); }
  std::vector<void*> kept(const Program& program) const {
    std::vector<void*> slots;
    for (const int slot : program.kept_slots()) slots.push_back(slots_.at(slot));
    return slots;
  }

 private:
  void allocate(int64_t size) { slots_.push_back(blocks_.emplace_back(size + 1, kGarbage).data()); }

  std::vector<Bytes> blocks_;
  std::vector<void*> slots_;
};

TEST(Program, LiveTemporariesNeverShareMemory) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    Program program(Target::cpu());
    std::vector<Tensor> live;
    for (int step = 0; step < 60; ++step) {
      if (live.empty() || random() % 5 < 3) {
        const auto size = static_cast<int64_t>(random() % 3000);
        const bool zeroed = random() % 8 == 0;
        live.push_back(zeroed ? program.zeros(DType::kUInt8, {size}) : bytes(program, size));
        if (zeroed) expect_filled(program, live.back(), 0);
        fill(program, live.back(), live.back().buffer + 1);
      } else {
        std::swap(live[random() % live.size()], live.back());
        expect_filled(program, live.back(), live.back().buffer + 1);
        live.pop_back();
      }
    }
    program.finish();
    Memory(program).run(program);
    ASSERT_FALSE(HasFailure()) << "trial " << trial;
  }
}

TEST(Program, AChainNeedsRoomForTwoLinks) {
  constexpr int64_t kSize = 4096;
  Program program(Target::cpu());
  bytes(program, 100 * kSize);  // Never used.
  Tensor input = bytes(program, kSize);
  for (int link = 0; link < 10; ++link) {
    const Tensor output = bytes(program, kSize);
    Arguments<std::array<void*, 2>> args;
    args.bind((*args)[0], input);
    args.bind((*args)[1], output);
    program.call(args, [](const std::array<void*, 2>& ends) { EXPECT_NE(ends[0], ends[1]); });
    input = output;
  }
  program.finish();
  EXPECT_EQ(program.workspace_bytes(), 2 * kSize);
  EXPECT_EQ(program.saved_bytes(), 0);
  Memory(program).run(program);
}

TEST(Program, ZerosAreZeroOnEveryRun) {
  Program program(Target::cpu());
  const Tensor counter = program.zeros(DType::kUInt8, {1000});
  fill(program, bytes(program, 5000), 1);
  expect_filled(program, counter, 0);
  fill(program, counter, 2);
  program.finish();
  Memory memory(program);
  memory.run(program);
  memory.run(program);
}

TEST(Program, BindsArgumentsAndOutputsOnEachRun) {
  Program program(Target::cpu());
  const Tensor result = bytes(program, 2);
  const Tensor given = program.argument(DType::kUInt8, {4}, {1}, 1);
  fill(program, given.slice(0, 1, 2), 7);
  fill(program, result, 9);
  EXPECT_EQ(program.publish(result), 0);
  program.finish();
  EXPECT_EQ(program.workspace_bytes(), 0);

  std::array arguments{Bytes(4), Bytes(4)};
  for (Bytes& argument : arguments) {
    Memory memory(program, {argument.data()});
    memory.run(program);
    EXPECT_EQ(argument, (Bytes{0, 7, 7, 0}));
    EXPECT_EQ(memory.output(0), (Bytes{9, 9, kGarbage}));
  }
}

TEST(Program, KeptTensorsReachTheNextProgram) {
  Program forward(Target::cpu());
  forward.argument(DType::kUInt8, {1}, {1}, 1);
  const std::vector<Tensor> kept{forward.argument(DType::kUInt8, {3}, {1}, 1), bytes(forward, 300),
                                 bytes(forward, 10), bytes(forward, 20)};
  forward.publish(kept[3]);
  for (const Tensor& tensor : kept) {
    fill(forward, tensor, tensor.buffer);
    forward.keep(tensor);
  }
  forward.keep({});
  fill(forward, bytes(forward, 1000), 99);
  forward.finish();
  EXPECT_EQ(forward.saved_bytes(), 3 * Program::kArenaAlignment);
  EXPECT_EQ(forward.kept_slots(), (std::vector{1, 3, 2})) << "the argument, the saved arena and the output";

  Program backward = Program::after(forward);
  fill(backward, bytes(backward, 1000), 99);
  fill(backward, backward.argument(DType::kUInt8, {2}, {1}, 1), 5);
  for (const Tensor& tensor : kept) expect_filled(backward, tensor, tensor.buffer);
  backward.finish();

  Bytes input(3);
  Memory first(forward, {nullptr, input.data()});
  first.run(forward);
  first.spoil_workspace();
  Bytes gradient(2);
  std::vector<void*> given = first.kept(forward);
  given.push_back(gradient.data());
  Memory(backward, given).run(backward);
  EXPECT_EQ(gradient, (Bytes{5, 5}));
}

TEST(Program, StepsThatOverlapShareNoMemory) {
  for (const bool overlap : {false, true}) {
    Program program(Target::cpu());
    fill(program, bytes(program, 8), 1);
    fill(program, bytes(program, 8), 2);
    if (overlap) program.overlap_last_steps();
    fill(program, bytes(program, 8), 3);
    program.finish();
    EXPECT_EQ(program.workspace_bytes(), (overlap ? 2 : 1) * Program::kArenaAlignment);
  }
}

TEST(Program, RefusesATensorThatWasNotKept) {
  Program forward(Target::cpu());
  const Tensor lost = bytes(forward, 8);
  fill(forward, lost, 1);
  forward.finish();
  Program backward = Program::after(forward);
  EXPECT_TRUE(fails(Fault::kRuntime, {"was kept"}, [&] { fill(backward, lost, 2); }));
}

TEST(Program, RefusesWhatItCannotPlace) {
  Program program(Target::cpu());
  const Tensor zeros = program.zeros(DType::kUInt8, {8});
  EXPECT_TRUE(fails(Fault::kRuntime, {"outlive"}, [&] { program.keep(zeros); }));
  EXPECT_TRUE(fails(Fault::kRuntime, {"whole temporary"}, [&] { program.publish(zeros); }));
  EXPECT_TRUE(fails(Fault::kRuntime, {"whole temporary"},
                    [&] { program.publish(bytes(program, 8).slice(0, 0, 4)); }));
  program.finish();
  EXPECT_TRUE(fails(Fault::kRuntime, {"each slot"}, [&] { program.run({}, nullptr); }));
}

TEST(Program, ListsEachKernelOnceAndSkipsEmptyGrids) {
  Program program(Target::described_gpu(90));
  program.launch({"a.cu", "first", 1, 32}, {});
  program.launch({"a.cu", "first", 2, 32}, {});
  program.launch({"a.cu", "second", 0, 32}, {});
  EXPECT_EQ(program.kernels().size(), 1U);
  EXPECT_TRUE(fails(Fault::kRuntime, {"2^31"}, [&] { program.launch({"a.cu", "first", 1L << 31, 32}, {}); }));
  EXPECT_TRUE(fails(Fault::kRuntime, {"shared memory"},
                    [&] { program.launch({"a.cu", "first", 1, 32, 1 << 20}, {}); }));
}

}  // namespace
}  // namespace ng
