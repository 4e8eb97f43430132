// JAX's default random numbers, so that a key gives the same action here as in a compiled policy.
#pragma once

#include <cmath>
#include <cstdint>

struct Key {
  uint32_t high, low;

  // Threefry-2x32 with 20 rounds (Salmon et al. 2011), of the counter `index`. The result is key
  // number `index` of `jax.random.split`.
  Key split(uint32_t index) const {
    constexpr int ROTATIONS[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
    const uint32_t schedule[3] = {high, low, high ^ low ^ 0x1BD11BDA};
    uint32_t x = high, y = index + low;
    for (int block = 0; block < 5; block++) {
      for (int bits : ROTATIONS[block % 2]) {
        x += y;
        y = (y << bits | y >> (32 - bits)) ^ x;
      }
      x += schedule[(block + 1) % 3];
      y += schedule[(block + 2) % 3] + block + 1;
    }
    return {x, y};
  }

  // Each of these is element `index` of a flattened array that `jax.random` draws with this key.
  float uniform(uint32_t index) const {
    Key bits = split(index);
    return ((bits.high ^ bits.low) >> 9) * 0x1p-23f;
  }

  float gumbel(uint32_t index) const {
    return -std::log(-std::log(std::fmax(uniform(index), 0x1p-126f)));
  }

  float normal(uint32_t index) const {
    // The inverse of erf: Winitzki's (2008) approximation, and one step of Halley's method.
    constexpr double PI = 3.141592653589793, A = 0.147;
    double target = 2.0 * uniform(index) - 1 + 0x1p-24, logarithm = std::log(1 - target * target);
    double b = 2 / (PI * A) + logarithm / 2;
    double x = std::copysign(std::sqrt(std::sqrt(b * b - logarithm / A) - b), target);
    double newton = (std::erf(x) - target) * std::sqrt(PI) / 2 * std::exp(x * x);
    return std::sqrt(2.0) * (x - newton / (1 + x * newton));
  }
};
