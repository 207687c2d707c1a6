#include <algorithm>
#include <array>

#include "ops/copy/copy_backends.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

constexpr int64_t kRun = 1024;

template <class Function>
void dispatch_carrier(DType dtype, Function function) {
  dtype == DType::kFloat64 ? function(double{}) : dispatch_float(dtype, function);
}

// Copies `count` neighbours along the innermost axis. A trip through FP32 would change the bits of a NaN, and
// saturate E5M2's infinities.
void copy_run(const CopyParams& p, CopyOffsets at, int64_t count) {
  dispatch_carrier(p.source_dtype, [&]<class T>(T) {
    const T* source = static_cast<const T*>(p.source) + at.source;
    T* destination = static_cast<T*>(p.destination) + at.destination;
    const int64_t source_step = p.source_strides[0];
    const int64_t destination_step = p.destination_strides[0];
    if (source_step == 1 && destination_step == 1) {
      std::copy_n(source, count, destination);
    } else {
      for (int64_t i = 0; i < count; ++i) destination[i * destination_step] = source[i * source_step];
    }
  });
}

// The same, between two types.
void convert_run(const CopyParams& p, CopyOffsets at, int64_t count) {
  std::array<float, kRun> values;
  if (p.source_strides[0] == 1) {
    cpu::load(p.source, p.source_dtype, at.source, count, values.data());
  } else {
    dispatch_float(p.source_dtype, [&]<class T>(T) {
      const T* source = static_cast<const T*>(p.source) + at.source;
      for (int64_t i = 0; i < count; ++i) values[i] = to_float(source[i * p.source_strides[0]]);
    });
  }
  if (p.destination_strides[0] == 1) {
    cpu::store(p.destination, p.destination_dtype, at.destination, count, values.data());
  } else {
    dispatch_float(p.destination_dtype, [&]<class T>(T) {
      T* destination = static_cast<T*>(p.destination) + at.destination;
      for (int64_t i = 0; i < count; ++i)
        destination[i * p.destination_strides[0]] = from_float<T>(values[i]);
    });
  }
}

auto choose_transfer(const CopyParams& p) {
  return p.source_dtype == p.destination_dtype ? copy_run : convert_run;
}

}  // namespace

void copy_cpu(const CopyParams& p) {
  const auto transfer = choose_transfer(p);
  cpu::parallel_rows(p.count, 1, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t count = std::min({kRun, end - begin, p.shape[0] - begin % p.shape[0]});
      transfer(p, offsets_of(p, p.rank, begin), count);
      begin += count;
    }
  });
}

// A tile passes through a buffer. Rows that lie a power of two apart would evict each other from the cache
// before the last of their elements was used.
void transpose_cpu(const CopyParams& p) {
  constexpr int kSide = 64;
  dispatch_carrier(p.source_dtype, [&]<class T>(T) {
    cpu::parallel_rows(count_tiles(p, kSide), int64_t{kSide} * kSide, [&](int64_t begin, int64_t end) {
      std::array<T, size_t{kSide} * kSide> buffer;
      CopyParams from_buffer = p;
      from_buffer.source = buffer.data();
      from_buffer.source_strides[0] = 1;
      for (int64_t index = begin; index < end; ++index) {
        const CopyTile tile = tile_at(p, kSide, index);
        for (int64_t i = 0; i < tile.sides[0]; ++i) {
          const T* source = static_cast<const T*>(p.source) + tile.corner.source + i * p.source_strides[0];
          for (int64_t j = 0; j < tile.sides[1]; ++j) buffer[j * kSide + i] = source[j * p.source_strides[1]];
        }
        for (int64_t j = 0; j < tile.sides[1]; ++j)
          choose_transfer(p)(from_buffer, {j * kSide, tile.corner.destination + j * p.destination_strides[1]},
                             tile.sides[0]);
      }
    });
  });
}

}  // namespace ng::ops
