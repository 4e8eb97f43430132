// A policy of dense layers, from raw observations to sampled actions, in one call.
//
// It mirrors `ActingPolicy` and the modules that it calls. actor.py describes the arrays.

#include <algorithm>
#include <vector>

#include "random.h"
#include "tile.h"

namespace {

constexpr int COLUMNS = NARROW;

enum Activation { TANH, RELU, ELU, SWISH, GELU, LEAKY_RELU };
enum Keys { NO_KEY, SHARED_KEY, KEY_PER_LANE, HELD_NOISE };

struct Layout {
  int32_t raw_size, features, layers, activation, has_layer_norm;
  int32_t is_greedy, is_squashed, has_state_deviation, dimensions, branches, choices, longest_hold;

  const int32_t* widths() const { return &longest_hold + 1; }
  const int32_t* branch_sizes() const { return widths() + layers; }
  const int32_t* sources() const { return branch_sizes() + branches; }
  const int32_t* origins() const { return sources() + features; }
};

struct Constants {
  float mean_scale, mean_clip, noise, random_share, hold_strength;
  Key hold_seed;
};

constexpr float LEAST_LOG_STD = -10, MOST_LOG_STD = 2, MOST_EPSILON = 0.999f, FORBIDDEN = -1e9f;
constexpr float NORM_EPSILON = 1e-5f, NEGATIVE_SLOPE = 0.01f;

// e^x, as 2^n times a Taylor series of the remainder. The C library's takes one value at a time.
Vector exponential(Vector x) {
  typedef uint32_t Integers __attribute__((vector_size(4 * WIDTH)));
  constexpr float ROUNDER = 0x1.8p23f;  // Adding this leaves a whole number in the lowest bits.
  x = x < -80 ? Vector{} - 80 : x > 80 ? Vector{} + 80 : x;
  Vector shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
  Vector rest = x - n * 0.693359375f + n * 2.12194440e-4f, series = Vector{} + 1;
  for (int k = 7; k > 0; k--) series = 1 + series * rest * (1.0f / k);
  return series * (Vector)(((Integers)shifted + 127) << 23);
}

// The standard normal distribution function, to about 1e-7 (Abramowitz and Stegun, 26.2.17).
Vector normal_share(Vector x) {
  Vector t = 1 / (1 + 0.2316419f * (x < 0 ? -x : x)), series{};
  for (float b : {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
    series = (series + b) * t;
  Vector tail = 0.39894228f * exponential(-0.5f * x * x) * series;
  return x < 0 ? tail : 1 - tail;
}

Vector activated(Vector x, int activation) {
  if (activation == RELU) return x < 0 ? Vector{} : x;
  if (activation == ELU) return x > 0 ? x : exponential(x) - 1;
  if (activation == SWISH) return x / (1 + exponential(-x));
  if (activation == GELU) return x * normal_share(x);
  if (activation == LEAKY_RELU) return x < 0 ? x * NEGATIVE_SLOPE : x;
  // Near zero, the formula for tanh would lose its digits to cancellation.
  Vector square = x * x, series = x + x * square * (square * (2.0f / 15) - 1.0f / 3);
  return square < 0.01f ? series : 1 - 2 / (exponential(2 * x) + 1);
}

void normalise(float* values, int size, const float* scale, const float* offset) {
  float mean = 0, variance = 0;
  for (int i = 0; i < size; i++) mean += values[i];
  mean /= size;
  for (int i = 0; i < size; i++) variance += (values[i] - mean) * (values[i] - mean);
  float factor = 1 / std::sqrt(variance / size + NORM_EPSILON);
  for (int i = 0; i < size; i++) values[i] = (values[i] - mean) * factor * scale[i] + offset[i];
}

// The network's outputs for a few lanes. Each method takes its weights from the front of `weights`.
class Network {
 public:
  Network(const Layout& layout, int lanes) : layout(layout), lanes(lanes) {
    stride = std::max({layout.features, layout.dimensions, layout.choices});
    for (int i = 0; i < layout.layers; i++) stride = std::max(stride, layout.widths()[i]);
    stride = (blocks_of(COLUMNS, stride) | 1) * COLUMNS;  // Odd, so that rows share no cache set.
    storage.resize(5 * lanes * stride);
    counting.resize(stride);
    for (int i = 0; i < stride; i++) counting[i] = i;
  }

  enum Part { MEAN, LOG_STD, LOGITS, HIDDEN, OTHER_HIDDEN };
  float* row(int part, int lane) { return &storage[(part * lanes + lane) * stride]; }

  void run(const float* all_weights, const float* raw) {
    weights = all_weights;
    int size = layout.features, hidden = HIDDEN;
    preprocess(raw);
    for (int i = 0; i < layout.layers; i++) {
      int next = HIDDEN + OTHER_HIDDEN - hidden, width = layout.widths()[i];
      dense(hidden, size, next, width);
      const float* norm = take(layout.has_layer_norm ? 2 * width : 0);
      for (int lane = 0; lane < lanes; lane++) {
        if (layout.has_layer_norm) normalise(row(next, lane), width, norm, norm + width);
        Vector* values = reinterpret_cast<Vector*>(row(next, lane));
        for (int v = 0; v < blocks_of(WIDTH, width); v++)
          values[v] = activated(values[v], layout.activation);
      }
      hidden = next, size = width;
    }
    dense(hidden, size, MEAN, layout.dimensions);
    dense(hidden, size, LOGITS, layout.choices);
    // A deviation that does not depend on the state is a layer with a bias and no inputs.
    dense(hidden, layout.has_state_deviation ? size : 0, LOG_STD, layout.dimensions);
  }

 private:
  const float* take(int count) { return (weights += count) - count; }

  void preprocess(const float* raw) {
    const int size = layout.features;
    const float *choice = take(size), *scale = take(size), *limit = take(size);
    const float *mean = take(size), *divisor = take(size);
    for (int lane = 0; lane < lanes; lane++, raw += layout.raw_size) {
      for (int i = 0; i < size; i++) {
        int origin = layout.origins()[i];
        float value = raw[layout.sources()[i]] - (origin < 0 ? 0 : raw[origin]);
        value = std::isnan(choice[i]) ? value / scale[i] : value == choice[i];
        row(HIDDEN, lane)[i] = std::clamp((value - mean[i]) / divisor[i], -limit[i], limit[i]);
      }
    }
  }

  // A tile may read past the end of a row of weights. Those columns of the result are never used.
  void dense(int from, int inputs, int to, int outputs) {
    const float *matrix = take(inputs * outputs), *bias = take(outputs);
    int rows[ROWS];
    for (int r = 0; r < ROWS; r++) rows[r] = r * stride;
    for (int column = 0; column < outputs; column += COLUMNS) {
      for (int lane = 0; lane < lanes; lane += ROWS) {
        int count = at_most(ROWS, lanes - lane);
        multiply(tile, row(from, lane), rows, count, counting.data(), inputs, matrix + column,
                 outputs);
        for (int r = 0; r < count; r++) {
          float* target = row(to, lane + r) + column;
          std::copy_n(bias + column, COLUMNS, target);
          tile.add_to(target, r, COLUMNS);
        }
      }
    }
  }

  const Layout& layout;
  const int lanes;
  int stride;
  const float* weights;
  Floats storage;
  std::vector<int> counting;
  Tile<COLUMNS> tile;
};

// The random numbers of one lane: row `lane` of the arrays that `key` draws.
struct Noise {
  Key key;
  uint32_t lane;
};

// `HeldNoise.keys`, for one lane.
Key held_key(const Constants& constants, uint32_t longest, uint32_t episode, uint32_t age) {
  Key seed = constants.hold_seed;
  float spread = float((seed.high + episode + age / longest) * 0x9E3779B9u) * 0x1p-32f;
  uint32_t interval = std::pow(float(longest + 1), spread * constants.hold_strength);
  return {seed.high + episode, seed.low + age - age % longest % interval};
}

int best_of(const float* scores, int size) {
  return std::max_element(scores, scores + size) - scores;
}

// Turns one branch's Q-values into the log-probabilities of an epsilon-greedy choice.
void make_epsilon_greedy(float* scores, int size, const uint8_t* mask, float epsilon) {
  int best = best_of(scores, size), allowed = mask ? std::count(mask, mask + size, 1) : size;
  epsilon = std::min(epsilon, MOST_EPSILON);
  for (int i = 0; i < size; i++) {
    float uniform = !mask || mask[i] ? epsilon / allowed : 0;
    scores[i] = std::max(std::log((i == best) * (1 - epsilon) + uniform), FORBIDDEN);
  }
}

// Writes one lane's action from the network's outputs. Without `noise`, it is the most likely one.
void choose(const Layout& layout, const Constants& constants, const float* mean,
            const float* log_std, float* logits, const uint8_t* mask, const Noise* noise,
            float* action) {
  Key continuous{}, discrete{};
  uint32_t lane = noise ? noise->lane : 0;
  bool is_random = false;
  if (noise) {
    Key key = noise->key;
    if (constants.random_share >= 0) {
      is_random = key.split(1).uniform(lane) < constants.random_share;
      key = key.split(is_random ? 2 : 0);
    }
    bool is_split = is_random || (layout.dimensions && layout.branches);
    continuous = is_split ? key.split(0) : key, discrete = is_split ? key.split(1) : key;
  }
  for (int i = 0; i < layout.dimensions; i++) {
    uint32_t index = lane * layout.dimensions + i;
    float value = layout.is_greedy ? std::tanh(mean[i]) : mean[i] * constants.mean_scale;
    value = std::clamp(value, -constants.mean_clip, constants.mean_clip);
    float spread = log_std[i];
    if (layout.has_state_deviation) spread = std::clamp(spread, LEAST_LOG_STD, MOST_LOG_STD);
    if (layout.is_greedy) spread = std::max(std::log(constants.noise), LEAST_LOG_STD);
    if (noise) value += std::exp(spread) * continuous.normal(index);
    if (layout.is_squashed) value = std::tanh(value);
    *action++ = is_random ? 2 * continuous.uniform(index) - 1 : value;
  }
  const int32_t* sizes = layout.branch_sizes();
  int widest = layout.branches ? *std::max_element(sizes, sizes + layout.branches) : 0;
  for (int branch = 0; branch < layout.branches; branch++) {
    int size = sizes[branch];
    for (int i = 0; i < size; i++)
      logits[i] = mask && !mask[i] ? -INFINITY : is_random ? 0 : logits[i];
    if (noise && layout.is_greedy && !is_random)
      make_epsilon_greedy(logits, size, mask, constants.noise);
    for (int i = 0; noise && i < size; i++)
      logits[i] += discrete.gumbel((lane * layout.branches + branch) * widest + i);
    *action++ = best_of(logits, size);
    logits += size, mask += mask ? size : 0;
  }
}

}  // namespace

// Writes `actions[lanes, dimensions + branches]`. `masks` and `keys` may be null.
EXPORTED void canter_act(const Layout* layout, const Constants* constants, const float* raw,
                         const uint8_t* masks, const Key* keys, int kind_of_keys, int first_lane,
                         int lanes, float* actions) {
  constexpr int MOST_LANES = 4 * ROWS;  // So that a large batch stays in the cache.
  for (int start = 0; start < lanes; start += MOST_LANES) {
    int count = at_most(MOST_LANES, lanes - start);
    Network network(*layout, count);
    network.run(reinterpret_cast<const float*>(constants + 1),
                raw + int64_t{start} * layout->raw_size);
    for (int i = 0; i < count; i++) {
      int64_t lane = start + i;
      Noise noise{};
      if (kind_of_keys == SHARED_KEY) noise = {*keys, uint32_t(first_lane + lane)};
      if (kind_of_keys == KEY_PER_LANE) noise.key = keys[lane];
      if (kind_of_keys == HELD_NOISE)
        noise.key = held_key(*constants, layout->longest_hold, keys[lane].high, keys[lane].low);
      choose(*layout, *constants, network.row(Network::MEAN, i), network.row(Network::LOG_STD, i),
             network.row(Network::LOGITS, i), masks ? masks + lane * layout->choices : nullptr,
             kind_of_keys == NO_KEY ? nullptr : &noise,
             actions + lane * (layout->dimensions + layout->branches));
    }
  }
}
