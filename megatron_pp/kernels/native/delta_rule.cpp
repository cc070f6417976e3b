// Implements the gated delta rule with its convolution, in fp32. ../delta_rule/chunked.py explains the rule.
//
// Here the chunks run one after another, and are short, so that a head's state stays in the cache. No sum is shared
// between threads, so the result does not depend on the number of threads. `d_x` names the gradient of `x`.

#include <algorithm>

#include "matrix.h"

// `_DeltaRule` in ../delta_rule/native.py has the same fields. Each matrix is [tokens, heads * width].
struct DeltaRule {
  Matrix inputs[3], d_inputs[3];   // q, k and v, before the convolution
  Matrix out;                      // in the backward, its gradient
  const float *log_decays, *betas, *filters;     // [tokens, value_heads] twice, and [conv_width, channels]
  float *d_log_decays, *d_betas, *d_filters;     // the last has a sum for each span, and starts as zeros
  const int32_t* starts;
  Size documents, span, key_heads, value_heads, key_dim, value_dim, conv_width;
  float unit_length_eps;

  Size channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
};

namespace {
namespace delta {

constexpr int CHUNK = 16, BLOCK = 8;  // tokens; the convolution has a block's sums in registers

// The left operand of a matmul. It is read an element at a time, so transposing it is free.
struct Factor {
  const float* data;
  Size row_step, depth_step;
};

// A matrix of fp32 rows that are whole vectors. What lies beyond a head's width, or a document's end, is zero.
struct Rows {
  float* data;
  Size width;

  INLINE float* operator[](Size row) const { return data + row * width; }
  INLINE Rows from(Size row) const { return {data + row * width, width}; }
  INLINE operator Factor() const { return {data, width, 1}; }
  INLINE Factor transposed() const { return {data, 1, width}; }
  INLINE void clear(Size rows) const { memset(data, 0, rows * width * sizeof(float)); }

  // Sets each vector of a row to `value(column)`.
  template <class Value> INLINE void set(Size row, Value value) const {
    float* to = (*this)[row];
    for (Size at = 0, end = width; at < end; at += LANES) store(to + at, value(at));
  }

  INLINE void scale(Size row, const float* source, float factor) const {
    set(row, [=](Size at) INLINED { return load(source + at) * factor; });
  }
};

// An allocator of a thread's scratch memory. Each new one hands out the same buffers again, from the first.
class Memory {
 public:
  Rows rows(Size count, Size width) { return {of<float>(count * width), width}; }

  Rows zeros(Size count, Size width) {
    Rows found = rows(count, width);
    return found.clear(count), found;
  }

  template <class T> T* of(Size count) {
    static thread_local Scratch pieces[48];
    return pieces[used++].of<T>(count);
  }

 private:
  int used = 0;
};

template <int ROWS, int VECTORS>
INLINE void add_tile(float* to, Size to_step, float keep, Factor left, const float* right, Size step, Size depth) {
  Floats tile[ROWS][VECTORS];
  UNROLLED for (int i = 0; i < ROWS; ++i) {
    UNROLLED for (int j = 0; j < VECTORS; ++j) tile[i][j] = keep ? load(to + i * to_step + j * LANES) * keep : Floats{};
  }
  const float* a = left.data;
  _Pragma("GCC unroll 2") for (; depth > 0; --depth, a += left.depth_step, right += step) {
    Floats b[VECTORS];
    UNROLLED for (int j = 0; j < VECTORS; ++j) b[j] = load(right + j * LANES);
    UNROLLED for (int i = 0; i < ROWS; ++i) {
      const Floats repeated = splat(a[i * left.row_step]);
      UNROLLED for (int j = 0; j < VECTORS; ++j) tile[i][j] = multiply_add(repeated, b[j], tile[i][j]);
    }
  }
  UNROLLED for (int i = 0; i < ROWS; ++i) {
    UNROLLED for (int j = 0; j < VECTORS; ++j) store(to + i * to_step + j * LANES, tile[i][j]);
  }
}

// Computes to = keep * to + left @ right, for a multiple of 8 rows. Unlike those of tiles.h, these operands are too
// small and change too often to be worth packing.
void matmul(Rows to, float keep, Factor left, Rows right, Size rows, Size depth) {
  constexpr int WIDE_ROWS = LANES / 2;  // AVX-512 has twice the registers
  auto rows_from = [=](Size row) { return Factor{left.data + row * left.row_step, left.row_step, left.depth_step}; };
  Size at = 0;
  for (; at + 2 * LANES <= to.width; at += 2 * LANES)
    for (Size row = 0; row < rows; row += WIDE_ROWS)
      add_tile<WIDE_ROWS, 2>(to[row] + at, to.width, keep, rows_from(row), right.data + at, right.width, depth);
  for (Size row = 0; at < to.width && row < rows; row += 8)
    add_tile<8, 1>(to[row] + at, to.width, keep, rows_from(row), right.data + at, right.width, depth);
}

void copy_transposed(Rows to, Rows from) {
  for (Size row = 0; row < to.width; row += LANES) {
    for (Size at = 0; at < from.width; at += LANES) {
      Words block[LANES];
      UNROLLED for (int i = 0; i < LANES; ++i) block[i] = read<Words>(from[row + i] + at);
      transpose(block);
      UNROLLED for (int i = 0; i < LANES; ++i) write(to[at + i] + row, block[i]);
    }
  }
}

INLINE float dot(const float* a, const float* b, Size count) {
  Floats sum{};
  for (Size at = 0; at < count; at += LANES) sum = multiply_add(load(a + at), load(b + at), sum);
  return sum_of(sum);
}

// Fills `rows` rows: the first `count` from `source`, and the rest with zeros.
void read_rows(Rows to, Size rows, Matrix source, Size count, Size width) {
  source.with_type([=](auto type) INLINED {
    for (Size i = 0; i < count; ++i) {
      const auto* row = source.row<decltype(type)>(i);
      to.set(i, [=](Size at) INLINED { return load(row + at, width - at); });
    }
  });
  to.from(count).clear(rows - count);
}

void store_rows(Matrix to, Rows source, Size count, Size width) {
  to.with_type([=](auto type) INLINED {
    for (Size i = 0; i < count; ++i) {
      auto* row = to.row<decltype(type)>(i);
      for (Size at = 0; at < width; at += LANES) store(row + at, load(source[i] + at), width - at);
    }
  });
}

// The queries, keys or values of one head of one document, with their convolution and SiLU.
class ConvolvedInput {
 public:
  Rows features, d_features;

  ConvolvedInput(const DeltaRule& a, int input, Size start, Size length, bool has_backward, Memory& memory)
      : a(a), input(input), start(start), length(length), padded(round_up(length, CHUNK)), history(a.conv_width - 1),
        width(input == 2 ? a.value_dim : a.key_dim), channels(a.channels()) {
    const Size room = round_up(width, LANES);
    raw = memory.rows(history + padded, room), features = memory.rows(padded, room);
    slopes = has_backward ? memory.rows(padded, room) : Rows{};
    d_features = has_backward ? memory.rows(padded + history, room) : Rows{};
  }

  void convolve(Size head) {
    column = head * width, channel = input * a.key_heads * a.key_dim + column;
    raw.clear(history), read_rows(raw.from(history), padded, a.inputs[input].from(start, column), length, width);
    const Rows to = features, to_slopes = slopes;
    for (Size first = 0; first < padded; first += BLOCK) {
      for (Size at = 0; at < width; at += LANES) {
        Floats sums[BLOCK];
        filter(sums, raw.from(first), at, false);
        UNROLLED for (int i = 0; i < BLOCK; ++i) {
          const Floats sigmoid = 1 / (1 + power_of_two(lesser(splat(126), sums[i] * -LOG2_E)));
          const Floats silu = sums[i] * sigmoid;
          store(to[first + i] + at, silu);
          if (to_slopes.data) store(to_slopes[first + i] + at, multiply_add(silu, 1 - sigmoid, sigmoid));
        }
      }
    }
    features.from(length).clear(padded - length);
  }

  // Computes the gradients of the input and the filters from `d_features`. It overwrites `features`.
  void backward(float* d_filters) {
    const Rows d_sums = d_features, inputs = raw, d_raw = features;
    for (Size i = 0; i < length; ++i)
      d_sums.set(i, [=, own = slopes[i]](Size at) INLINED { return load(d_sums[i] + at) * load(own + at); });
    d_sums.from(length).clear(padded + history - length);
    for (Size first = 0; first < length; first += BLOCK) {
      for (Size at = 0; at < width; at += LANES) {
        Floats block[BLOCK];
        filter(block, d_sums.from(first), at, true);
        UNROLLED for (int i = 0; i < BLOCK; ++i) store(d_raw[first + i] + at, block[i]);
        UNROLLED for (int i = 0; i < BLOCK; ++i) block[i] = load(d_sums[first + i] + at);
        for (Size offset = 0; offset <= history; ++offset) {
          Floats sum{};
          UNROLLED for (int i = 0; i < BLOCK; ++i)
            sum = multiply_add(block[i], load(inputs[first + i + offset] + at), sum);
          float* total = d_filters + offset * channels + channel + at;
          store(total, load(total, width - at) + sum, width - at);
        }
      }
    }
    store_rows(a.d_inputs[input].from(start, column), d_raw, length, width);
  }

  // Scales each row to the length `wanted`, and stores the factors.
  void normalise(float wanted, float* factors) const {
    for (Size i = 0; i < length; ++i)
      factors[i] = wanted / __builtin_sqrtf(dot(features[i], features[i], features.width) + a.unit_length_eps);
    for (Size i = 0; i < length; ++i) features.scale(i, features[i], factors[i]);
  }

  void normalise_backward(float wanted, const float* factors) const {
    for (Size i = 0; i < length; ++i) {
      const float *row = features[i], *d_row = d_features[i], factor = factors[i];
      const float along = dot(row, d_row, features.width) / (wanted * wanted);
      d_features.set(i, [=](Size at) INLINED { return (load(d_row + at) - load(row + at) * along) * factor; });
    }
  }

 private:
  // Convolves one vector of each of a block's rows, from that row and the `history` rows after it.
  INLINE void filter(Floats (&sums)[BLOCK], Rows source, Size at, bool is_mirrored) const {
    UNROLLED for (int i = 0; i < BLOCK; ++i) sums[i] = Floats{};
    for (Size offset = 0; offset <= history; ++offset) {
      const Size row = is_mirrored ? history - offset : offset;
      const Floats weight = load(a.filters + row * channels + channel + at, width - at);
      UNROLLED for (int i = 0; i < BLOCK; ++i) sums[i] = multiply_add(weight, load(source[i + offset] + at), sums[i]);
    }
  }

  const DeltaRule& a;
  const int input;
  const Size start, length, padded, history, width, channels;
  Size column, channel;
  Rows raw, slopes;
};

struct alignas(sizeof(Floats)) Square {
  float cells[CHUNK * CHUNK];
  INLINE Rows rows() { return {cells, CHUNK}; }
};

// The decays and the solved triangular system of one value head in one chunk.
struct Gates {
  Square decays;   // [to token, from token]
  Square inverse;  // of the system, I + beta * overlaps * decays below the diagonal
  float from_start[CHUNK], betas[CHUNK];

  INLINE float to_end(Size token) { return decays.rows()[CHUNK - 1][token]; }
  INLINE float whole() const { return from_start[CHUNK - 1]; }

  // The tokens from `count` on neither decay nor write.
  void fill(const float* log_decays, const float* own_betas, Size step, Size count, Rows overlaps) {
    float each[CHUNK] = {};
    for (Size i = 0; i < CHUNK; ++i) betas[i] = i < count ? own_betas[i * step] : 0;
    for (Size i = 0; i < count; ++i) each[i] = log_decays[i * step] * LOG2_E;
    for (Size at = 0; at < CHUNK; at += LANES) store(each + at, power_of_two(load(each + at)));
    float so_far = 1;
    for (Size i = 0; i < CHUNK; ++i) from_start[i] = so_far *= each[i];
    // The inverse has the same decays as the system, so it is solved without them.
    for (int at = 0; at < CHUNK; at += LANES) {
      Floats decay{}, solved[CHUNK];
      UNROLLED for (int i = 0; i < CHUNK; ++i) {
        const Floats unit = lane_numbers() + at == i ? splat(1) : Floats{};
        Floats sum{};
        UNROLLED for (int j = 0; j < i; ++j) sum = multiply_add(splat(overlaps[i][j]), solved[j], sum);
        solved[i] = multiply_add(splat(-betas[i]), sum, unit), decay = multiply_add(decay, splat(each[i]), unit);
        store(decays.rows()[i] + at, decay), store(inverse.rows()[i] + at, decay * solved[i]);
      }
    }
  }

  INLINE Rows decayed(Square& to, Rows source) {
    for (Size at = 0; at < CHUNK * CHUNK; at += LANES)
      store(to.cells + at, load(source.data + at) * load(decays.cells + at));
    return to.rows();
  }
};

// The forward and backward of one key head of one document, with the value heads that it serves.
class Group {
 public:
  Group(const DeltaRule& a, Size document, Size key_head, bool has_backward)
      : a(a), start(a.starts[document]), length(a.starts[document + 1] - start), padded(round_up(length, CHUNK)),
        first_head(key_head * a.value_heads / a.key_heads), end_head(first_head + a.value_heads / a.key_heads),
        key_room(round_up(a.key_dim, LANES)), value_room(round_up(a.value_dim, LANES)),
        query_length(1 / __builtin_sqrtf(a.key_dim)), q(a, 0, start, length, has_backward, memory),
        k(a, 1, start, length, has_backward, memory), v(a, 2, start, length, has_backward, memory),
        factors(memory.rows(2, padded)), overlaps(memory.rows(padded, CHUNK)), scores(memory.rows(padded, CHUNK)),
        state(memory.rows(key_room, value_room)), spare(memory.rows(CHUNK, value_room)) {
    q.convolve(key_head), q.normalise(query_length, factors[0]);
    k.convolve(key_head), k.normalise(1, factors[1]);
    const Rows by_token = memory.rows(key_room, CHUNK);
    for (Size first = 0; first < length; first += CHUNK) {
      copy_transposed(by_token, k.features.from(first));
      matmul(overlaps.from(first), 0, k.features.from(first), by_token, CHUNK, a.key_dim);
      matmul(scores.from(first), 0, q.features.from(first), by_token, CHUNK, a.key_dim);
    }
  }

  void forward() {
    const Rows corrections = memory.rows(CHUNK, value_room), out = memory.rows(CHUNK, value_room);
    Gates gates;
    Square decayed;
    for (Size head = first_head; head < end_head; ++head) {
      v.convolve(head);
      for (Size first = 0; first < length; first += CHUNK) {
        correct(head, first, gates, corrections);
        if (first) {
          matmul(out, 0, q.features.from(first), state, CHUNK, a.key_dim);
          for (Size i = 0; i < CHUNK; ++i) out.scale(i, out[i], gates.from_start[i]);
        }
        matmul(out, first > 0, gates.decayed(decayed, scores.from(first)), corrections, CHUNK, CHUNK);
        store_rows(a.out.from(start + first, head * a.value_dim), out, tokens_from(first), a.value_dim);
        advance(first, gates, corrections);
      }
    }
  }

  void backward(float* d_filters) {
    Gates* gates = memory.of<Gates>(padded / CHUNK);
    const Rows corrections = memory.rows(padded, value_room);
    const Rows states = memory.rows(padded / CHUNK * value_room, key_room);
    auto state_at = [&](Size first) { return states.from(first / CHUNK * value_room); };  // transposed
    d_overlaps = memory.zeros(padded, CHUNK), d_scores = memory.zeros(padded, CHUNK);
    d_out = memory.rows(CHUNK, value_room), d_targets = memory.rows(CHUNK, value_room);
    d_keys = memory.rows(CHUNK, key_room), flipped = memory.rows(value_room, greater<Size>(CHUNK, key_room));
    q.d_features.clear(padded), k.d_features.clear(padded);

    for (Size head = first_head; head < end_head; ++head) {
      v.convolve(head);
      for (Size first = 0; first < length; first += CHUNK) {
        if (first) copy_transposed(state_at(first), state);
        correct(head, first, gates[first / CHUNK], corrections.from(first));
        advance(first, gates[first / CHUNK], corrections.from(first));
      }
      for (Size first = padded - CHUNK; first >= 0; first -= CHUNK)
        chunk_backward(head, first, gates[first / CHUNK], corrections.from(first), state_at(first));
      v.backward(d_filters);
    }

    for (Size first = 0; first < length; first += CHUNK) {
      const Rows keys = k.features.from(first), own = d_overlaps.from(first);
      Square both_ways;
      copy_transposed(both_ways.rows(), own);
      add_chunk(both_ways.rows(), own);
      matmul(q.d_features.from(first), 1, d_scores.from(first), keys, CHUNK, CHUNK);
      matmul(k.d_features.from(first), 1, d_scores.from(first).transposed(), q.features.from(first), CHUNK, CHUNK);
      matmul(k.d_features.from(first), 1, both_ways.rows(), keys, CHUNK, CHUNK);
    }
    q.normalise_backward(query_length, factors[0]), q.backward(d_filters);
    k.normalise_backward(1, factors[1]), k.backward(d_filters);
  }

 private:
  Size tokens_from(Size first) const { return lesser<Size>(CHUNK, length - first); }
  Size gate_at(Size head, Size first) const { return (start + first) * a.value_heads + head; }

  static INLINE void add_chunk(Rows to, Rows more) {
    for (Size at = 0; at < CHUNK * to.width; at += LANES)
      store(to.data + at, load(to.data + at) + load(more.data + at));
  }

  // Subtracts the state's predictions from the values, in place, and solves for the corrections that the chunk writes.
  void correct(Size head, Size first, Gates& gates, Rows corrections) {
    const Size at = gate_at(head, first);
    gates.fill(a.log_decays + at, a.betas + at, a.value_heads, tokens_from(first), overlaps.from(first));
    const Rows misses = v.features.from(first), reads = spare, targets = spare;
    if (first) matmul(reads, 0, k.features.from(first), state, CHUNK, a.key_dim);
    for (Size i = 0; i < CHUNK; ++i) {
      const float decay = gates.from_start[i];
      if (first) misses.set(i, [=](Size j) INLINED { return load(misses[i] + j) - load(reads[i] + j) * decay; });
      targets.scale(i, misses[i], gates.betas[i]);
    }
    matmul(corrections, 0, gates.inverse.rows(), targets, CHUNK, CHUNK);
  }

  // Updates the state to the end of the chunk.
  void advance(Size first, Gates& gates, Rows corrections) {
    if (first + CHUNK >= length) return;
    for (Size i = 0; i < CHUNK; ++i) spare.scale(i, corrections[i], gates.to_end(i));
    matmul(state, first ? gates.whole() : 0, k.features.from(first).transposed(), spare, key_room, CHUNK);
  }

  // `state` holds the gradient of the state after the chunk, and is left with that of the one before it.
  void chunk_backward(Size head, Size first, Gates& gates, Rows corrections, Rows transposed_state) {
    const Rows keys = k.features.from(first), d_state = state;
    const Rows d_corrections = spare, by_token{flipped.data, CHUNK}, transposed_d_state{flipped.data, key_room};
    const bool is_last = first + CHUNK >= length;
    // The gradients of the logarithms of decays, over the spans that touch an edge of the chunk.
    float d_from_start[CHUNK] = {}, d_to_end[CHUNK] = {};

    if (!is_last) {
      copy_transposed(transposed_d_state, d_state);
      for (Size i = 0; i < CHUNK; ++i) spare.scale(i, corrections[i], gates.to_end(i));
      matmul(k.d_features.from(first), 1, spare, transposed_d_state, CHUNK, a.value_dim);
      if (first) d_from_start[CHUNK - 1] = gates.whole() * dot(transposed_state[0], flipped[0], key_room * value_room);
      matmul(d_corrections, 0, keys, d_state, CHUNK, a.key_dim);
      for (Size i = 0; i < CHUNK; ++i) {
        d_corrections.scale(i, d_corrections[i], gates.to_end(i));
        d_to_end[i] = dot(d_corrections[i], corrections[i], value_room);
      }
    }
    Square decayed_scores, d_decayed_scores, against_system;
    read_rows(d_out, CHUNK, a.out.from(start + first, head * a.value_dim), tokens_from(first), a.value_dim);
    const Rows mix = gates.decayed(decayed_scores, scores.from(first));
    matmul(d_corrections, !is_last, mix.transposed(), d_out, CHUNK, CHUNK);
    matmul(d_targets, 0, gates.inverse.rows().transposed(), d_corrections, CHUNK, CHUNK);
    copy_transposed(by_token, corrections);
    matmul(d_decayed_scores.rows(), 0, d_out, by_token, CHUNK, a.value_dim);
    matmul(against_system.rows(), 0, d_targets, by_token, CHUNK, a.value_dim);  // minus its gradient
    for (Size i = 0; i < CHUNK; ++i) v.d_features.scale(first + i, d_targets[i], gates.betas[i]);

    if (first) {
      const Rows d_reads = spare;
      for (Size i = 0; i < CHUNK; ++i) {
        d_out.scale(i, d_out[i], gates.from_start[i]);
        d_reads.scale(i, v.d_features[first + i], -gates.from_start[i]);
      }
      auto through_state = [&](ConvolvedInput& reader, Rows d_read, float keep) {
        const Rows own = reader.features.from(first);
        matmul(d_keys, 0, d_read, transposed_state, CHUNK, a.value_dim);
        for (Size i = 0; i < CHUNK; ++i) d_from_start[i] += dot(d_keys[i], own[i], key_room);
        add_chunk(reader.d_features.from(first), d_keys);
        matmul(d_state, keep, own.transposed(), d_read, key_room, CHUNK);
      };
      through_state(q, d_out, is_last ? 0 : gates.whole()), through_state(k, d_reads, 1);
    }

    // A token's decay is in every span that starts before it and ends at it or later. Those ends are summed backwards.
    float by_start[CHUNK], from_chunk_start = 0;
    memcpy(by_start, d_to_end, sizeof by_start);
    for (int i = tokens_from(first) - 1; i >= 0; --i) {
      Floats d_beta{}, d_log_decay{};
      for (int at = 0; at < CHUNK; at += LANES) {
        const Ints is_earlier = lane_numbers() + at < i;
        const Floats decay = load(gates.decays.rows()[i] + at), d_score = load(d_decayed_scores.rows()[i] + at);
        const Floats d_system = is_earlier ? -load(against_system.rows()[i] + at) * decay : Floats{};
        const Floats through_system = d_system * load(overlaps[first + i] + at);
        float *to_scores = d_scores[first + i] + at, *to_overlaps = d_overlaps[first + i] + at;
        store(to_scores, load(to_scores) + d_score * decay);
        store(to_overlaps, load(to_overlaps) + d_system * gates.betas[i]);
        const Floats spans = load(by_start + at) + d_score * load(mix[i] + at) + through_system * gates.betas[i];
        store(by_start + at, spans);
        d_beta += through_system, d_log_decay += is_earlier ? spans : Floats{};
      }
      from_chunk_start += d_from_start[i];
      a.d_log_decays[gate_at(head, first + i)] = from_chunk_start + sum_of(d_log_decay);
      a.d_betas[gate_at(head, first + i)] = dot(d_targets[i], v.features[first + i], value_room) + sum_of(d_beta);
    }
  }

  const DeltaRule& a;
  Memory memory;
  const Size start, length, padded, first_head, end_head, key_room, value_room;
  const float query_length;
  ConvolvedInput q, k, v;
  const Rows factors, overlaps, scores;  // the last two are k @ k.T and q @ k.T within each chunk
  const Rows state, spare;
  Rows d_overlaps, d_scores, d_out, d_targets, d_keys, flipped;
};

// A task is one key head of the documents that start in one span of tokens.
template <class Action> void for_each_group(const DeltaRule& a, Size threads, Action action) {
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (threads > 1)
  for (Size task = 0; task < blocks_in(a.starts[a.documents], a.span) * a.key_heads; ++task) {
    const WithoutDenormals flushing;  // strong decays are full of them
    const Size span = task / a.key_heads;
    auto first_from = [&](Size token) { return std::lower_bound(a.starts, a.starts + a.documents, token) - a.starts; };
    for (Size document = first_from(span * a.span), end = first_from((span + 1) * a.span); document < end; ++document)
      action(document, task % a.key_heads, span);
  }
}

}  // namespace delta
}  // namespace

extern "C" void delta_rule(const DeltaRule* a, Size threads) {
  delta::for_each_group(*a, threads, [=](Size document, Size head, Size) {
    delta::Group(*a, document, head, false).forward();
  });
}

extern "C" void delta_rule_backward(const DeltaRule* a, Size threads) {
  delta::for_each_group(*a, threads, [=](Size document, Size head, Size span) {
    delta::Group(*a, document, head, true).backward(a->d_filters + span * a->conv_width * a->channels());
  });
}
