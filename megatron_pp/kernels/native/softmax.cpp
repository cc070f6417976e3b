// The softmax of cross-entropy, a row at a time, so that the logits are read from memory once.

#include "matrix.h"

// `_Softmax` in softmax.py has the same fields.
struct Softmax {
  Matrix logits;
  Size rows, columns;
  const int64_t* targets;  // columns; one that is outside belongs to another rank
  const float* weights;
  float *log_sums, *picked;
  const float* z_weights;  // null without a z-loss
};

namespace {

template <class T> INLINE Floats logits_from(const T* row, Size at, Size columns) {
  if (at + LANES <= columns) return load(row + at);
  return lane_numbers() < int(columns - at) ? load(row + at, columns - at) : splat(-INFINITE);
}

// Fills in the row's statistics. Returns the sum of exp(logit - highest logit), and keeps those terms.
template <class T> float measure_row(const Softmax& s, Size i, const T* row, float* terms) {
  const Size columns = s.columns, target = s.targets[i];
  const T* next = s.logits.row<T>(lesser(i + 1, s.rows - 1));
  Floats peaks = splat(-INFINITE);
  for (Size at = 0; at < columns; at += LANES) peaks = greater(peaks, logits_from(row, at, columns));
  const float highest = highest_of(peaks);
  double total = 0;
  for (Size first = 0; first < columns; first += 64 * LANES) {  // short sums in fp32 lose little
    Floats part{};
    for (Size at = first, end = lesser(columns, first + 64 * LANES); at < end; at += LANES) {
      __builtin_prefetch(next + at, 0, 2);
      Floats term = power_of_two((logits_from(row, at, columns) - highest) * LOG2_E);
      store(terms + at, term), part += term;
    }
    total += sum_of(part);
  }
  s.log_sums[i] = highest + __builtin_log(total);
  s.picked[i] = 0 <= target && target < columns ? load(row + target, 1)[0] : 0;
  return total;
}

// Overwrites the row with weight * (chance - is_target), plus 2 * z_weight * log_sum * chance for a z-loss.
template <class T, class Chances> INLINE void write_gradient(const Softmax& s, Size i, T* row, Chances chances_at) {
  const Size columns = s.columns, target = s.targets[i];
  const Floats weight = splat(s.weights[i]);
  if (s.z_weights) {
    const Floats of_chances = splat(s.weights[i] + 2 * s.z_weights[i] * s.log_sums[i]);
    for (Size at = 0; at < columns; at += LANES) {
      Floats gradient = chances_at(at) * of_chances;
      if (uint64_t(target - at) < LANES) gradient -= lane_numbers() == int(target - at) ? weight : Floats{};
      store(row + at, gradient, columns - at);
    }
    return;
  }
  for (Size at = 0; at < columns; at += LANES) {
    Floats chances = chances_at(at);
    if (uint64_t(target - at) < LANES) chances -= lane_numbers() == int(target - at) ? splat(1) : Floats{};
    store(row + at, chances * weight, columns - at);
  }
}

template <class Action> void for_each_row(const Softmax& s, Size threads, Action action) {
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (Size i = 0; i < s.rows; ++i) {
    static thread_local Scratch scratch;
    s.logits.with_type([&](auto type) { action(i, s.logits.row<decltype(type)>(i), scratch.of<float>(s.columns)); });
  }
}

}  // namespace

extern "C" void softmax_statistics(const Softmax* s, Size threads) {
  for_each_row(*s, threads, [=](Size i, auto* row, float* terms) { measure_row(*s, i, row, terms); });
}

extern "C" void softmax_gradient(const Softmax* s, Size threads) {
  for_each_row(*s, threads, [=](Size i, auto* row, float*) {
    const Size columns = s->columns;
    const float log_sum = s->log_sums[i];
    auto chances_at = [=](Size at) { return power_of_two((logits_from(row, at, columns) - log_sum) * LOG2_E); };
    write_gradient(*s, i, row, chances_at);
  });
}

// Both of the above, with one exponential for each logit.
extern "C" void softmax_statistics_and_gradient(const Softmax* s, Size threads) {
  for_each_row(*s, threads, [=](Size i, auto* row, float* terms) {
    const float share = 1 / measure_row(*s, i, row, terms);
    write_gradient(*s, i, row, [=](Size at) { return load(terms + at) * share; });
  });
}
