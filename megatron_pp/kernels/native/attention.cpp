// Implements causal attention within documents, in blocks that stay in the cache, as FlashAttention does. No sum is
// shared between threads, so the result does not depend on the number of threads.

#include <initializer_list>

#include "tiles.h"

// `_Attention` in ../attention/native.py has the same fields. Each matrix is [tokens, heads * width].
struct Attention {
  Matrix queries, keys, values, out;
  Matrix grad_out, grad_queries, grad_keys, grad_values;  // each query head has its own of the last two
  float* log_sums;                                        // [heads, tokens]
  const int32_t* starts;
  Size documents, tokens, heads, heads_in_a_group, key_width, value_width, window;
};

namespace {

constexpr Size QUERIES = 48, KEYS = 256;  // in a block
constexpr Size SCORES_STRIDE = KEYS + 2 * LANES;

// The width of a head's queries and keys, or of its values and output.
template <class Form> struct Width {
  explicit Width(Size count) : features(count), words(words_in<Form>(count)), stride(round_up(count, LANES)) {}
  const Size features, words, stride;  // the stride is that between rows of sums
};

// The forward and backward of one head of one document.
template <class Form> class Head {
 public:
  Head(const Attention& whole, Size document, Size head)
      : a(whole), length(a.starts[document + 1] - a.starts[document]), key_width(a.key_width),
        value_width(a.value_width), scale(1 / __builtin_sqrtf(a.key_width)) {
    const Size start = a.starts[document], group = head / a.heads_in_a_group;
    a.keys = a.keys.from(start, group * a.key_width), a.values = a.values.from(start, group * a.value_width);
    for (Matrix* each : {&a.queries, &a.grad_queries, &a.grad_keys})
      if (each->data) *each = each->from(start, head * a.key_width);
    for (Matrix* each : {&a.out, &a.grad_out, &a.grad_values})
      if (each->data) *each = each->from(start, head * a.value_width);
    a.log_sums += head * a.tokens + start;
  }

  // Computes the output of every `parts`th block of queries, with an online softmax.
  void forward(Size part, Size parts) {
    if (part * QUERIES >= length) return;
    static thread_local Scratch for_keys, for_values, for_queries, for_sums, for_scores, for_probs;
    const Right keys = by_position(a.keys, key_width, for_keys);
    const Right values = by_feature(a.values, length, value_width, for_values);
    const Size stride = value_width.stride;
    float *sums = for_sums.of<float>(QUERIES * stride), *scores = for_scores.of<float>(QUERIES * SCORES_STRIDE);
    Element* probs = for_probs.of<Element>(QUERIES * SCORES_STRIDE);
    const float to_exponent = scale * LOG2_E;

    for (Size first = part * QUERIES; first < length; first += parts * QUERIES) {
      const Size rows = lesser(QUERIES, length - first);
      const Left queries = as_left(a.queries.from(first, 0), rows, key_width, for_queries);
      float highest[QUERIES], shifts[QUERIES];
      Floats totals[QUERIES] = {};
      for (float& each : highest) each = -1e30f;  // finite, as a row may see no key of a block
      memset(sums, 0, QUERIES * stride * sizeof(float));

      for (Size key = first_key(first); key < first + rows; key += KEYS) {
        const Size columns = lesser(KEYS, first + rows - key);
        score(queries, keys, scores, rows, key, columns);
        apply_mask(scores, first, rows, key, columns);
        for (Size i = 0; i < rows; ++i) {
          Floats peaks = splat(-INFINITE);
          for (Size j = 0; j < columns; j += LANES) peaks = greater(peaks, load(scores + i * SCORES_STRIDE + j));
          shifts[i] = greater(highest[i], highest_of(peaks) * to_exponent);
        }
        for (Size i = 0; i < rows; ++i) {
          const Floats shift = splat(-shifts[i]), kept = power_of_two(highest[i] + shift);
          Floats total = totals[i] * kept;
          for (Size j = 0, at = i * SCORES_STRIDE; j < columns; j += LANES, at += LANES) {
            Floats prob = power_of_two(multiply_add(load(scores + at), splat(to_exponent), shift));
            store(probs + at, prob), total += prob;
          }
          totals[i] = total, highest[i] = shifts[i];
          scale_row(sums + i * stride, kept);
        }
        add_over_keys(probs, values, value_width, sums, rows, key, columns);
      }

      for (Size i = 0; i < rows; ++i) {
        const float total = sum_of(totals[i]);
        scale_row(sums + i * stride, splat(1 / total));
        a.log_sums[first + i] = highest[i] / LOG2_E + __builtin_logf(total);
      }
      write_rows<false>(a.out.from(first, 0), rows, a.value_width, sums, stride);
    }
  }

  void backward() {
    if (!length) return;
    static thread_local Scratch for_keys[2], for_values, for_queries[2], for_grad_out[2], for_sums, for_scores[2];
    static thread_local Scratch for_probs[2], for_transposed;
    const Right keys = by_position(a.keys, key_width, for_keys[0]);
    const Right values = by_position(a.values, value_width, for_values);
    const Right key_features = by_feature(a.keys, length, key_width, for_keys[1]);
    const Size even_length = round_up(length, 2), room = even_length * (key_width.stride + value_width.stride);
    float* grad_queries = for_sums.of<float>(QUERIES * key_width.stride + room);
    float* grad_keys = grad_queries + QUERIES * key_width.stride;
    float* grad_values = grad_keys + even_length * key_width.stride;
    memset(grad_keys, 0, room * sizeof(float));
    float* scores = for_scores[0].of<float>(QUERIES * SCORES_STRIDE);
    float* grad_probs = for_scores[1].of<float>(QUERIES * SCORES_STRIDE);
    Element* probs = for_probs[0].of<Element>(QUERIES * SCORES_STRIDE);
    Element* grad_scores = for_probs[1].of<Element>(QUERIES * SCORES_STRIDE);
    Word* transposed = for_transposed.of<Word>(QUERIES * PANEL);
    const Floats to_exponent = splat(scale * LOG2_E), score_scale = splat(scale);

    for (Size first = 0; first < length; first += QUERIES) {
      const Size rows = lesser(QUERIES, length - first);
      const Matrix own_queries = a.queries.from(first, 0), own_grad_out = a.grad_out.from(first, 0);
      const Left queries = as_left(own_queries, rows, key_width, for_queries[0]);
      const Left grad_out = as_left(own_grad_out, rows, value_width, for_grad_out[0]);
      const Right query_features = by_feature(own_queries, rows, key_width, for_queries[1]);
      const Right grad_out_features = by_feature(own_grad_out, rows, value_width, for_grad_out[1]);
      float means[QUERIES];  // of `grad_probs`, weighted by the probabilities
      for (Size i = 0; i < rows; ++i) means[i] = dot_with_grad(first + i);
      memset(grad_queries, 0, QUERIES * key_width.stride * sizeof(float));

      for (Size key = first_key(first); key < first + rows; key += KEYS) {
        const Size columns = lesser(KEYS, first + rows - key);
        score(queries, keys, scores, rows, key, columns);
        apply_mask(scores, first, rows, key, columns);
        score(grad_out, values, grad_probs, rows, key, columns);
        for (Size i = 0; i < rows; ++i) {
          const Floats shift = splat(-a.log_sums[first + i] * LOG2_E), mean = splat(means[i]);
          for (Size j = 0, at = i * SCORES_STRIDE; j < columns; j += LANES, at += LANES) {
            Floats prob = power_of_two(multiply_add(load(scores + at), to_exponent, shift));
            store(probs + at, prob);
            store(grad_scores + at, prob * (load(grad_probs + at) - mean) * score_scale);
          }
        }
        add_over_keys(grad_scores, key_features, key_width, grad_queries, rows, key, columns);
        add_over_queries(probs, grad_out_features, value_width, grad_values, rows, key, columns, transposed);
        add_over_queries(grad_scores, query_features, key_width, grad_keys, rows, key, columns, transposed);
      }
      write_rows<false>(a.grad_queries.from(first, 0), rows, a.key_width, grad_queries, key_width.stride);
    }
    write_rows<false>(a.grad_keys, length, a.key_width, grad_keys, key_width.stride);
    write_rows<false>(a.grad_values, length, a.value_width, grad_values, value_width.stride);
  }

 private:
  using Element = typename Form::Element;

  // Returns the start of the panel with the first key that a query sees.
  Size first_key(Size query) const { return a.window ? greater<Size>(0, query - a.window + 1) / PANEL * PANEL : 0; }

  Left as_left(Matrix source, Size rows, Width<Form> width, Scratch& scratch) const {
    Word* copy = scratch.of<Word>(QUERIES * width.stride);
    copy_rows<Form>(source, rows, width.features, copy, round_up(width.words, LANES));
    return {copy, round_up(width.words, LANES), 1};
  }

  // Packs a right operand with a column for each position.
  Right by_position(Matrix source, Width<Form> width, Scratch& scratch) const {
    Word* panels = scratch.of<Word>(round_up(length, PANEL) * width.words);
    pack_transposed<Form>(source, width.features, length, panels);
    return {panels, width.words};
  }

  // Packs a right operand with a column for each feature.
  Right by_feature(Matrix source, Size rows, Width<Form> width, Scratch& scratch) const {
    Word* panels = scratch.of<Word>(round_up(width.features, PANEL) * words_in<Form>(rows));
    pack<Form>(source, rows, width.features, panels);
    return {panels, words_in<Form>(rows)};
  }

  void score(Left left, Right right, float* scores, Size rows, Size key, Size columns) const {
    right.panels += key * right.panel_words;
    multiply_packed<Form>(left, right, {scores, SCORES_STRIDE, false}, rows, columns, right.panel_words);
  }

  // Applies the causal mask and the sliding window.
  void apply_mask(float* scores, Size first, Size rows, Size key, Size columns) const {
    for (Size i = 0; i < rows; ++i) {
      const int last = first + i - key, earliest = a.window ? greater<Size>(0, last - a.window + 1) : 0;
      auto hide = [=](int from, int to) {
        for (int j = from / LANES * LANES; j < lesser<int>(to, round_up(columns, LANES)); j += LANES) {
          float* at = scores + i * SCORES_STRIDE + j;
          Ints places = lane_numbers() + j;
          store(at, (places >= earliest) & (places <= last) ? load(at) : splat(-INFINITE));
        }
      };
      hide(0, earliest), hide(greater(0, last + 1), KEYS);
    }
  }

  // sums[queries, width] += block @ features[key:]
  void add_over_keys(const Element* block, Right features, Width<Form> width, float* sums, Size rows, Size key,
                     Size columns) const {
    features.panels += key / Form::DEPTH * PANEL;
    Left left{(const Word*)block, SCORES_STRIDE / Form::DEPTH, 1};
    multiply_packed<Form>(left, features, {sums, width.stride, true}, rows, width.features, words_in<Form>(columns));
  }

  // sums[key:, width] += block.T @ features
  void add_over_queries(const Element* block, Right features, Width<Form> width, float* sums, Size rows, Size key,
                        Size columns, Word* panel) const {
    for (Size column = 0; column < columns; column += PANEL) {
      const Size count = lesser<Size>(PANEL, columns - column);
      pack<Form>(matrix_at(block + column, SCORES_STRIDE), rows, round_up(count, LANES), panel);
      Sums part{sums + (key + column) * width.stride, width.stride, true};
      multiply_packed<Form>({panel, 1, PANEL}, features, part, count, width.features, features.panel_words);
    }
  }

  INLINE void scale_row(float* row, Floats factor) const {
    for (Size j = 0, width = value_width.features; j < width; j += LANES) store(row + j, load(row + j) * factor);
  }

  float dot_with_grad(Size query) const {
    const Size width = value_width.features;
    Floats sum{};
    a.out.with_type([&](auto type) {
      const auto *out = a.out.row<decltype(type)>(query), *grad_out = a.grad_out.row<decltype(type)>(query);
      for (Size j = 0; j < width; j += LANES)
        sum = multiply_add(load(out + j, width - j), load(grad_out + j, width - j), sum);
    });
    return sum_of(sum);
  }

  Attention a;
  const Size length;
  const Width<Form> key_width, value_width;
  const float scale;
};

template <class Action> void for_each_head(const Attention& a, Size threads, Size parts, Action action) {
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (threads > 1)
  for (Size task = 0; task < a.documents * a.heads * parts; ++task) {
    const Size document = task / parts / a.heads, head = task / parts % a.heads;
    if (a.queries.is_bf16) action(Head<Pairs>(a, document, head), task % parts);
    else action(Head<Singles>(a, document, head), task % parts);
  }
}

}  // namespace

extern "C" void attend(const Attention* attention, Size threads) {
  const Size parts = blocks_in(threads, attention->heads);  // so that one long document keeps every thread busy
  for_each_head(*attention, threads, parts, [=](auto head, Size part) { head.forward(part, parts); });
}

// All of a head's queries add to the gradients of its keys, so one thread takes a whole head.
extern "C" void attend_backward(const Attention* attention, Size threads) {
  for_each_head(*attention, threads, 1, [](auto head, Size) { head.backward(); });
}
