// What lies between the experts' two products, in one pass: the bias, SwiGLU or its clamped form, and the row's gate.

#include "matrix.h"

// `_Activation` in activation.py has the same fields.
struct Activation {
  Matrix in, out;  // [rows, 2 * width] and [rows, width]; in the backward, `out` holds the result's gradient
  Matrix of_in;
  const float *gates, *biases;  // the latter may be null, and is [groups, 2 * width]
  float *of_gates, *of_biases;
  const int32_t* ends;
  Size rows, width, groups;
  float limit, slope;  // with a limit, gate and up features alternate; without one, they are the two halves
};

namespace {

constexpr Size LEAST_ELEMENTS_OF_A_THREAD = 1 << 15;

struct GateUp {
  Floats gate, up;
};

template <bool CLAMPS, class T>
INLINE GateUp load_pairs(const T* row, const float* biases, Size width, Size at, Size count) {
  auto biased = [=](Size place, Size size) INLINED {
    return biases ? load(row + place, size) + load(biases + place, size) : load(row + place, size);
  };
  if (!CLAMPS) return {biased(at, count), biased(width + at, count)};
  Words first = (Words)biased(2 * at, 2 * count), second{};
  if (2 * count > LANES) second = (Words)biased(2 * at + LANES, 2 * count - LANES);
  // One more zip than this would restore the order, so these undo one.
  UNROLLED for (int done = 1; done < LANES; done *= 2) zip(first, second, first, second);
  return {(Floats)first, (Floats)second};
}

template <bool CLAMPS, class T> INLINE void store_pairs(T* row, GateUp pairs, Size width, Size at, Size count) {
  if (!CLAMPS) return store(row + at, pairs.gate, count), store(row + width + at, pairs.up, count);
  Words first, second;
  zip((Words)pairs.gate, (Words)pairs.up, first, second);
  store(row + 2 * at, (Floats)first, 2 * count);
  if (2 * count > LANES) store(row + 2 * at + LANES, (Floats)second, 2 * count - LANES);
}

const float* biases_of_row(const Activation& a, Size row) {
  if (!a.biases) return nullptr;
  Size low = 0, high = a.groups - 1;
  while (low < high) {
    const Size middle = (low + high) / 2;
    if (row < a.ends[middle]) high = middle;
    else low = middle + 1;
  }
  return a.biases + low * 2 * a.width;
}

template <bool CLAMPS, bool IS_BACKWARD, class T> void activate_row(const Activation& a, Size row) {
  const T* in = a.in.row<T>(row);
  T *out = a.out.row<T>(row), *of_in = IS_BACKWARD ? a.of_in.row<T>(row) : nullptr;
  const float* biases = biases_of_row(a, row);
  const Floats weight = splat(a.gates[row]), limit = splat(a.limit), slope = splat(CLAMPS ? a.slope : 1);
  const Size width = a.width;
  Floats of_weight{};
  for_each_vector(width, [&](Size at, Size count) INLINED {
    const GateUp raw = load_pairs<CLAMPS>(in, biases, width, at, count);
    // In this order of arguments, a NaN passes through.
    const Floats gate = CLAMPS ? lesser(limit, raw.gate) : raw.gate;
    const Floats up = CLAMPS ? greater(-limit, lesser(limit, raw.up)) + 1 : raw.up;
    const Floats sigmoid = 1 / (1 + power_of_two(lesser(splat(120), gate * slope * -LOG2_E))), swish = gate * sigmoid;
    if (!IS_BACKWARD) return store(out + at, swish * up * weight, count);
    const Floats of_out = load(out + at, count), weighted = of_out * weight;
    of_weight += of_out * swish * up;
    GateUp of{weighted * up * (sigmoid + slope * swish * (1 - sigmoid)), weighted * swish};
    if (CLAMPS) {
      of.gate = raw.gate > limit ? Floats{} : of.gate;
      of.up = (raw.up > limit) | (raw.up < -limit) ? Floats{} : of.up;
    }
    store_pairs<CLAMPS>(of_in, of, width, at, count);
  });
  if (IS_BACKWARD) a.of_gates[row] = sum_of(of_weight);
}

template <bool IS_BACKWARD> void activate_rows(const Activation& a, Size threads) {
  a.in.with_type([&](auto type) {
    using T = decltype(type);
    const auto activate = a.limit ? activate_row<true, IS_BACKWARD, T> : activate_row<false, IS_BACKWARD, T>;
#pragma omp parallel for num_threads(threads) if (threads > 1)
    for (Size row = 0; row < a.rows; ++row) activate(a, row);
  });
}

void sum_bias_gradient(const Activation& a, Size group) {
  float* sums = a.of_biases + group * 2 * a.width;
  memset(sums, 0, 2 * a.width * sizeof(float));
  a.of_in.with_type([&](auto type) {
    for (Size row = group ? a.ends[group - 1] : 0; row < a.ends[group]; ++row) {
      const auto* terms = a.of_in.row<decltype(type)>(row);
      for_each_vector(2 * a.width, [=](Size at, Size count) INLINED {
        store(sums + at, load(sums + at, count) + load(terms + at, count), count);
      });
    }
  });
}

Size threads_for(const Activation& a, Size most) {
  return lesser(most, 1 + a.rows * a.width / LEAST_ELEMENTS_OF_A_THREAD);
}

}  // namespace

extern "C" void activate(const Activation* a, Size threads) { activate_rows<false>(*a, threads_for(*a, threads)); }

extern "C" void activate_backward(const Activation* a, Size threads) {
  threads = threads_for(*a, threads);
  activate_rows<true>(*a, threads);
  if (!a->of_biases) return;
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (threads > 1)
  for (Size group = 0; group < a->groups; ++group) sum_bias_gradient(*a, group);
}
