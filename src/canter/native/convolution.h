// A 2D convolution and its two gradients, for a few images at a time on one thread.
//
// Each is a matrix product with the images' patches, which `multiply` reads in place. Images are
// [plane, height, width, inner], where the channel is plane * inner + i, and only images of bytes
// have more than one plane. The filters are a matrix [patch + 1, outputs] whose last row is the
// bias, where a patch is [kernel, kernel, channel].
#pragma once

#include <algorithm>
#include <vector>

#include "tile.h"

// The sizes of a convolution, and the tables of offsets that follow from them.
struct Geometry {
  int planes, height, width, channels, outputs, kernel, stride, padding;
  int inner = channels / planes;
  int row_size = width * inner;
  int padded_width = width + 2 * padding;
  int image_size = height * width * channels;
  int padded_plane = (height + 2 * padding) * padded_width * inner;
  int padded_size = planes * padded_plane;
  int out_height = (height + 2 * padding - kernel) / stride + 1;
  int out_width = (padded_width - kernel) / stride + 1;
  int pixels = out_height * out_width;
  int patch = kernel * kernel * channels;
  // Small images go through in groups, so that few rows of the last tile are wasted.
  int group = std::clamp(192 / pixels, 1, 8);

  // Where each output pixel's patch starts, in a group of padded images.
  std::vector<int> patch_starts = table(group * pixels, [this](int p) {
    int image = p / pixels, y = p % pixels / out_width, x = p % out_width;
    return image * padded_size + (y * padded_width + x) * stride * inner;
  });
  // Where each element of a patch lies, from the patch's start.
  std::vector<int> in_patch = table(patch, [this](int k) {
    int y = k / channels / kernel, x = k / channels % kernel, channel = k % channels;
    return channel / inner * padded_plane + (y * padded_width + x) * inner + channel % inner;
  });

  // Where row `y` of a plane starts inside its padding.
  int padded_row(int y) const { return ((y + padding) * padded_width + padding) * inner; }

  template <class Offset>
  static std::vector<int> table(int count, Offset offset) {
    std::vector<int> offsets(count);
    for (int i = 0; i < count; i++) offsets[i] = offset(i);
    return offsets;
  }
};

// A batch of images: floats, or bytes that stand for (byte - centre) * scale, within a limit.
// `scaling` then holds an image of centres, a row of scales for each plane, and the limit.
struct Images {
  const void* data;
  const float* scaling = nullptr;
};

// One thread's scratch space, which it keeps from one group of images to the next.
struct Scratch {
  Floats padded, deltas;
  std::vector<int> delta_rows, in_delta;
};

// A leaky ReLU. Its slope is 1 where `signs`, the outputs of the forward pass, are not negative.
// Without `signs`, each value's own sign decides.
struct Activation {
  float negative_slope;
  const float* signs;

  // Applies it to `count` values, which stand at `position` among all the outputs.
  template <int COLUMNS>
  void apply(float* __restrict target, const float* values, int64_t position, int count) const {
    const float *deciding = signs ? signs + position : values, slope = negative_slope;
    if (count == COLUMNS) {
      for (int v = 0; v < COLUMNS / WIDTH; v++) {
        Vector value = reinterpret_cast<const Vector*>(values)[v];
        Vector sign = reinterpret_cast<const Vector*>(deciding)[v];
        reinterpret_cast<Vector*>(target)[v] = sign >= 0 ? value : value * slope;
      }
    } else {
      for (int c = 0; c < count; c++) target[c] = deciding[c] >= 0 ? values[c] : values[c] * slope;
    }
  }
};

// Copies a matrix into panels [columns / COLUMNS, rows, COLUMNS], which `multiply` reads in order.
template <int COLUMNS>
Floats as_panels(const float* matrix, int rows, int columns, int row_stride, int column_stride) {
  Floats panels(int64_t{rows} * COLUMNS * blocks_of(COLUMNS, columns));
  for (int start = 0; start < columns; start += COLUMNS)
    for (int64_t r = 0; r < rows; r++)
      for (int64_t c = 0; c < at_most(COLUMNS, columns - start); c++)
        panels[(int64_t{start} * rows) + r * COLUMNS + c] =
            matrix[r * row_stride + (start + c) * column_stride];
  return panels;
}

// The three passes over the `count` images from number `first`, with tiles of COLUMNS columns.
template <int COLUMNS>
class Convolver {
  static constexpr int VECTORS = Tile<COLUMNS>::VECTORS;

 public:
  Convolver(const Geometry& geometry, Activation activation, Scratch& scratch)
      : g(geometry), activation(activation), scratch(scratch) {}

  // `filters` is the whole filter matrix as panels. With `biased` unset, its last row is ignored.
  void outputs(Images images, const float* filters, bool biased, int64_t first, int count,
               float* outputs) {
    const float* source = padded_floats(images, first, count);
    for (int p = 0; p < count * g.pixels; p += ROWS) {
      int rows = at_most(ROWS, count * g.pixels - p);
      for (int column = 0; column < g.outputs; column += COLUMNS) {
        const float* panel = filters + int64_t{column} * (g.patch + 1);
        const Vector* bias = reinterpret_cast<const Vector*>(panel + g.patch * COLUMNS);
        multiply(tile, source, &g.patch_starts[p], rows, g.in_patch.data(), g.patch, panel);
        for (int r = 0; r < rows; r++) {
          for (int v = 0; biased && v < VECTORS; v++) tile.sums[r][v] += bias[v];
          int64_t position = (first * g.pixels + p + r) * g.outputs + column;
          activation.apply<COLUMNS>(outputs + position, tile.row(r), position,
                                    at_most(COLUMNS, g.outputs - column));
        }
      }
    }
  }

  // Adds to `totals`, the gradient of the filter matrix, given the gradient of the outputs.
  void filter_gradient(Images images, const float* gradient, bool biased, int64_t first, int count,
                       float* totals) {
    constexpr int DEPTH = COLUMNS == NARROW ? 100 : 200;  // So many stay in the fastest cache.
    const float* source = padded_floats(images, first, count);
    int pixels = count * g.pixels, step = blocks_of(blocks_of(DEPTH, pixels), pixels);
    load_gradient(gradient, first, count);
    for (int p = 0; p < pixels; p += step) {
      int depth = at_most(step, pixels - p);
      for (int column = 0; column < g.outputs; column += COLUMNS) {
        const float* panel = deltas_at(p, column);
        int columns = at_most(COLUMNS, g.outputs - column);
        for (int k = 0; k < g.patch; k += ROWS) {
          int rows = at_most(ROWS, g.patch - k);
          multiply(tile, source, &g.in_patch[k], rows, &g.patch_starts[p], depth, panel);
          for (int r = 0; r < rows; r++)
            tile.add_to(totals + int64_t{k + r} * g.outputs + column, r, columns);
        }
        if (!biased) continue;
        for (int v = 0; v < VECTORS; v++) {
          Vector sum = {};
          for (int i = 0; i < depth; i++)
            sum += reinterpret_cast<const Vector*>(panel + i * COLUMNS)[v];
          tile.sums[0][v] = sum;
        }
        tile.add_to(totals + int64_t{g.patch} * g.outputs + column, 0, columns);
      }
    }
  }

  // Writes the gradient of the images. `transposed` is the filters' transpose as panels.
  void image_gradient(const float* transposed, const float* gradient, int64_t first, int count,
                      float* images) {
    load_gradient(gradient, first, count);
    auto& [padded, deltas, delta_rows, in_delta] = scratch;
    if (delta_rows.empty()) {
      int panel = g.group * g.pixels * COLUMNS;
      delta_rows = g.table(g.group * g.pixels, [](int p) { return p * COLUMNS; });
      in_delta = g.table(g.outputs, [=](int n) { return n / COLUMNS * panel + n % COLUMNS; });
    }
    if (g.padding) padded.resize(g.group * g.padded_size);
    float* sums = g.padding ? padded.data() : images + first * g.image_size;
    std::fill_n(sums, count * g.padded_size, 0);
    for (int p = 0; p < count * g.pixels; p += ROWS) {
      int rows = at_most(ROWS, count * g.pixels - p);
      for (int k = 0; k < g.patch; k += COLUMNS) {
        int columns = at_most(COLUMNS, g.patch - k);
        const int* places = &g.in_patch[k];
        bool are_adjacent = places[columns - 1] - places[0] == columns - 1;
        multiply(tile, deltas.data(), &delta_rows[p], rows, in_delta.data(), g.outputs,
                 transposed + int64_t{k} * g.outputs);
        for (int r = 0; r < rows; r++) {
          float* patch = sums + g.patch_starts[p + r];
          if (are_adjacent) tile.add_to(patch + places[0], r, columns);
          else for (int c = 0; c < columns; c++) patch[places[c]] += tile.row(r)[c];
        }
      }
    }
    for (int i = 0; g.padding && i < count; i++)
      for (int y = 0; y < g.height; y++)
        std::copy_n(&padded[i * g.padded_size + g.padded_row(y)], g.row_size,
                    images + (first + i) * g.image_size + y * g.row_size);
  }

 private:
  // The images as floats with a border of zeros. Most floats need no border, and are not copied.
  const float* padded_floats(Images images, int64_t first, int count) {
    const float* floats = static_cast<const float*>(images.data);
    if (!images.scaling && !g.padding) return floats + first * g.image_size;
    scratch.padded.resize(g.group * g.padded_size);
    for (int plane = 0; plane < count * g.planes; plane++) {
      for (int y = 0; y < g.height; y++) {
        float* target = &scratch.padded[plane * g.padded_plane + g.padded_row(y)];
        int64_t start = first * g.image_size + (plane * g.height + y) * g.row_size;
        if (images.scaling) convert_row(images, start, plane % g.planes, y, target);
        else std::copy_n(floats + start, g.row_size, target);
      }
    }
    return scratch.padded.data();
  }

  void convert_row(Images images, int64_t start, int plane, int y, float* __restrict target) const {
    const uint8_t* bytes = static_cast<const uint8_t*>(images.data) + start;
    const int size = g.row_size;
    const float* centres = images.scaling + (plane * g.height + y) * size;
    const float* scales = images.scaling + g.image_size + plane * size;
    const float limit = images.scaling[g.image_size + g.planes * size];
    if (size < WIDTH) {
      for (int x = 0; x < size; x++)
        target[x] = std::clamp((bytes[x] - centres[x]) * scales[x], -limit, limit);
      return;
    }
    typedef int Integers __attribute__((vector_size(4 * WIDTH)));
    for (int next = 0; next < size; next += WIDTH) {
      int x = at_most(next, size - WIDTH);  // The last vector overlaps the one before it.
      Integers whole;
      for (int i = 0; i < WIDTH; i++) whole[i] = bytes[x + i];
      Vector value = __builtin_convertvector(whole, Vector);
      value -= *reinterpret_cast<const Vector*>(centres + x);
      value *= *reinterpret_cast<const Vector*>(scales + x);
      value = value < -limit ? Vector{} - limit : value;
      *reinterpret_cast<Vector*>(target + x) = value > limit ? Vector{} + limit : value;
    }
  }

  // Fills `deltas` with the outputs' gradient from before the activation, as panels.
  void load_gradient(const float* gradient, int64_t first, int count) {
    scratch.deltas.resize(blocks_of(COLUMNS, g.outputs) * g.group * g.pixels * COLUMNS);
    for (int p = 0; p < count * g.pixels; p++) {
      for (int column = 0; column < g.outputs; column += COLUMNS) {
        int64_t position = (first * g.pixels + p) * g.outputs + column;
        activation.apply<COLUMNS>(deltas_at(p, column), gradient + position, position,
                                  at_most(COLUMNS, g.outputs - column));
      }
    }
  }

  float* deltas_at(int pixel, int column) {
    return &scratch.deltas[(column / COLUMNS * g.group * g.pixels + pixel) * COLUMNS];
  }

  const Geometry& g;
  const Activation activation;
  Scratch& scratch;
  Tile<COLUMNS> tile;
};
