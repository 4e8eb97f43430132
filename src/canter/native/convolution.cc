// Runs the passes of convolution.h on XLA's threads, as one target of its foreign function
// interface. convolution.py describes the operands.

#include "convolution.h"

#include <atomic>
#include <memory>
#include <new>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

enum Result { IMAGES, FILTERS, OUTPUTS };

// Calls `work(number, scratch)` for each number below `count`, on this thread and on any of the
// pool's that are free. Returns false if memory ran out. It never waits for a thread that has not
// begun, so it cannot deadlock when it is itself called from the pool.
template <class Work>
bool in_parallel(ffi::ThreadPool& pool, int count, const Work& work) {
  struct Progress {
    std::atomic<int> begun{0}, ended{0};
    std::atomic<bool> has_failed{false};
  };
  auto progress = std::make_shared<Progress>();  // A late thread may read it after we return.
  auto take_work = [progress, count, &work] {
    Scratch scratch;
    for (int number; (number = progress->begun++) < count; progress->ended++) {
      try {
        work(number, scratch);
      } catch (const std::bad_alloc&) {
        progress->has_failed = true;
      }
    }
  };
  for (int n = 1; n < at_most(count, pool.num_threads()); n++)
    pool.Schedule(decltype(take_work)(take_work));
  take_work();
  while (progress->ended < count) std::this_thread::yield();
  return !progress->has_failed;
}

// How many groups of images each thread takes at a time. The sizes alone decide it, so that the
// filters' gradient is summed in the same order with any number of threads.
int groups_per_share(const Geometry& g, int batch, Result result) {
  constexpr double LEAST_PRODUCTS = 2e6;  // With fewer, waking a thread costs more than it gains.
  double products = double(g.group) * g.pixels * g.patch * g.outputs;
  int most_shares = result == FILTERS ? 32 : 128;  // Each share of FILTERS has sums of its own.
  int least = std::max<int>(LEAST_PRODUCTS / products, result == FILTERS ? 2 : 1);
  return std::max(blocks_of(most_shares, blocks_of(g.group, batch)), least);
}

// The operands of one call. `first` and `second` are the two arrays that are not the `result`.
struct Pass {
  Result result;
  int batch;
  bool biased;
  Images first;
  const float* second;
  Activation activation;
};

// Writes the pass's result to `target`. Throws `std::bad_alloc` if memory runs out.
template <int COLUMNS>
void run(ffi::ThreadPool& pool, const Geometry& g, const Pass& pass, float* target) {
  const Result result = pass.result;
  const int share = g.group * groups_per_share(g, pass.batch, result);
  const int shares = blocks_of(share, pass.batch);
  const int64_t filter_size = int64_t{g.patch + 1} * g.outputs;

  Floats panels;
  std::unique_ptr<float[]> sums(result == FILTERS ? new float[shares * filter_size] : nullptr);
  if (result == OUTPUTS)
    panels = as_panels<COLUMNS>(pass.second, g.patch + 1, g.outputs, g.outputs, 1);
  if (result == IMAGES) {
    const float* filters = static_cast<const float*>(pass.first.data);
    panels = as_panels<COLUMNS>(filters, g.outputs, g.patch, 1, g.outputs);
  }

  bool has_succeeded = in_parallel(pool, shares, [&](int number, Scratch& scratch) {
    Convolver<COLUMNS> convolver(g, pass.activation, scratch);
    float* own_sums = sums ? &sums[number * filter_size] : nullptr;
    if (own_sums) std::fill_n(own_sums, filter_size, 0);
    for (int i = number * share, end = at_most(pass.batch, i + share); i < end; i += g.group) {
      int count = at_most(g.group, end - i);
      if (result == OUTPUTS)
        convolver.outputs(pass.first, panels.data(), pass.biased, i, count, target);
      if (result == IMAGES) convolver.image_gradient(panels.data(), pass.second, i, count, target);
      if (result == FILTERS)
        convolver.filter_gradient(pass.first, pass.second, pass.biased, i, count, own_sums);
    }
  });
  if (!has_succeeded) throw std::bad_alloc();
  if (result == FILTERS) {
    std::fill_n(target, filter_size, 0);
    for (int number = 0; number < shares; number++)
      for (int64_t i = 0; i < filter_size; i++) target[i] += sums[number * filter_size + i];
  }
}

ffi::Error convolve(ffi::ThreadPool pool, ffi::AnyBuffer first, ffi::Buffer<ffi::F32> second,
                    ffi::Buffer<ffi::F32> signs, ffi::Buffer<ffi::F32> scaling,
                    ffi::ResultBuffer<ffi::F32> written, ffi::Span<const int32_t> sizes,
                    float negative_slope) try {
  auto optional = [](auto& array) { return array.element_count() ? array.typed_data() : nullptr; };
  const Images images{first.untyped_data(), optional(scaling)};
  const Activation activation{negative_slope, optional(signs)};
  const bool biased = sizes[2];
  const Pass pass{Result(sizes[0]), sizes[1], biased, images, second.typed_data(), activation};
  const Geometry g{sizes[3], sizes[4], sizes[5], sizes[6], sizes[7], sizes[8], sizes[9], sizes[10]};
  (g.outputs > NARROW ? run<WIDE> : run<NARROW>)(pool, g, pass, written->typed_data());
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "Out of memory in a convolution.");
}

}  // namespace

EXPORTED XLA_FFI_Error* canter_convolve(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(canter_convolve, convolve,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Ret<ffi::Buffer<ffi::F32>>()
                                  .Attr<ffi::Span<const int32_t>>("sizes")
                                  .Attr<float>("negative_slope"));
