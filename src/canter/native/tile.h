// A small block of a matrix product that stays in registers. All the kernels are built on it.
//
// The sources are compiled once for each instruction set, so vectors have a constant width here.
#pragma once

#include <cstdint>
#include <new>
#include <vector>

#ifdef _WIN32
#define EXPORTED extern "C" __declspec(dllexport)
#else
#define EXPORTED extern "C" __attribute__((visibility("default")))
#endif

// WIDTH is the floats in a vector. ROWS is as many rows of a tile as the registers hold.
// scripts/check_kernels.py defines both, to check each shape of tile on any machine.
#ifndef WIDTH
#if defined(__AVX512F__)
constexpr int WIDTH = 16, ROWS = 8;
#elif defined(__AVX2__)
constexpr int WIDTH = 8, ROWS = 6;
#elif defined(__aarch64__)
constexpr int WIDTH = 4, ROWS = 6;
#else
constexpr int WIDTH = 4, ROWS = 3;
#endif
#endif
// The two numbers of columns that a tile may have. With one vector in a row, every multiplication
// needs a load of its own, and the loads set the pace. So WIDE has at least two.
constexpr int NARROW = 16, WIDE = WIDTH < 16 ? NARROW : 2 * WIDTH;

// The low alignment lets a vector start at any float.
typedef float Vector __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));

// Allocates from the start of a cache line. A vector that straddles two lines takes two loads.
template <class T>
struct LineAllocator {
  using value_type = T;
  static constexpr std::align_val_t LINE{64};
  T* allocate(std::size_t count) { return static_cast<T*>(operator new(count * sizeof(T), LINE)); }
  void deallocate(T* memory, std::size_t) { operator delete(memory, LINE); }
  bool operator==(const LineAllocator&) const { return true; }
  bool operator!=(const LineAllocator&) const { return false; }
};
using Floats = std::vector<float, LineAllocator<float>>;

constexpr int at_most(int a, int b) { return a < b ? a : b; }
constexpr int blocks_of(int size, int count) { return (count + size - 1) / size; }

template <int COLUMNS>
struct alignas(64) Tile {
  static constexpr int VECTORS = COLUMNS / WIDTH;
  Vector sums[ROWS][VECTORS];

  float* row(int r) { return reinterpret_cast<float*>(sums[r]); }

  // Adds the first `count` values of row `r` to `target`.
  void add_to(float* target, int r, int count) {
    if (count == COLUMNS) {
      for (int v = 0; v < VECTORS; v++) reinterpret_cast<Vector*>(target)[v] += sums[r][v];
    } else {
      for (int c = 0; c < count; c++) target[c] += row(r)[c];
    }
  }
};

// Sets tile[r][c] to the sum over k < depth of a[rows[r] + steps[k]] * b[k * b_stride + c].
//
// The left matrix is never built: two tables of offsets say where its elements lie. So it can be
// the patches of an image, or their transpose. Rows past `row_count` repeat the last one. Each sum
// runs in the order of k, so a row's result does not depend on the other rows.
template <int COLUMNS>
inline void multiply(Tile<COLUMNS>& tile, const float* a, const int* rows, int row_count,
                     const int* steps, int depth, const float* b, int b_stride = COLUMNS) {
  constexpr int VECTORS = Tile<COLUMNS>::VECTORS;
  const float* starts[ROWS];
  Vector sums[ROWS][VECTORS] = {};
  for (int r = 0; r < ROWS; r++) starts[r] = a + rows[at_most(r, row_count - 1)];
#pragma GCC unroll 2
  for (int k = 0; k < depth; k++, b += b_stride) {
    const Vector* right = reinterpret_cast<const Vector*>(b);
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; r++) {
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; v++) sums[r][v] += starts[r][steps[k]] * right[v];
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < ROWS; r++) {
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; v++) tile.sums[r][v] = sums[r][v];
  }
}
