// Implements the GEMM micro-kernel: operands are packed into words, and multiplied a tile of registers at a time.
//
// A matmul sums over its depth. A word holds one fp32 of that depth (`Singles`), or two bf16 (`Pairs`). The right
// operand is packed in panels, each of [words][PANEL columns].
#pragma once

#include "matrix.h"

constexpr int TILE_ROWS = 6, TILE_VECTORS = LANES / 4, PANEL = TILE_VECTORS * LANES;

struct Singles {
  using Element = float;
  static constexpr int DEPTH = 1;
  static INLINE Floats accumulate(Words a, Words b, Floats sum) { return multiply_add((Floats)a, (Floats)b, sum); }
  // Reads words from one row that runs along the depth.
  template <class T> static INLINE Words along(const T* row, Size count) { return (Words)load(row, count); }
  // Reads words from the rows at one word's depth. The second row is null past the end.
  template <class T> static INLINE Words across(const T* row, const T*, Size at, Size count) {
    return (Words)load(row + at, count);
  }
  template <class Action> static INLINE void with_type(const Matrix& matrix, Action action) {
    matrix.with_type(action);
  }
};

#ifdef __AVX512BF16__
struct Pairs {
  using Element = Bf16;
  static constexpr int DEPTH = 2;
  static INLINE Floats accumulate(Words a, Words b, Floats sum) { return add_pair_products(a, b, sum); }
  static INLINE Words along(const Bf16* row, Size count) { return read_up_to<Words>(row, count); }
  static INLINE Words across(const Bf16* row, const Bf16* next, Size at, Size count) {
    Words low = widen(read_up_to<Halves>(row + at, count));
    return next ? low | widen(read_up_to<Halves>(next + at, count)) << 16 : low;
  }
  template <class Action> static INLINE void with_type(const Matrix&, Action action) { action(Bf16{}); }
};
#else
using Pairs = Singles;  // bf16 is then widened as it is packed
#endif

template <class Form> INLINE Size words_in(Size depth) { return blocks_in(depth, Form::DEPTH); }

// Copies a left operand from [rows, depth] to [rows][stride] words. The stride is whole vectors.
template <class Form> void copy_rows(Matrix source, Size rows, Size depth, Word* to, Size stride) {
  Form::with_type(source, [=](auto type) INLINED {
    for (Size i = 0; i < rows; ++i) {
      auto* row = source.row<decltype(type)>(i);
      Word* copy = to + i * stride;
      for_each_vector<LANES * Form::DEPTH>(depth, [=](Size at, Size count) INLINED {
        write(copy + at / Form::DEPTH, Form::along(row + at, count));
      });
    }
  });
}

// Packs a right operand of [depth, columns] into panels.
template <class Form> void pack(Matrix source, Size depth, Size columns, Word* panels) {
  Size words = words_in<Form>(depth);
  Form::with_type(source, [=](auto type) INLINED {
    using T = decltype(type);
    for (Size word = 0; word < words; ++word) {
      Size first = word * Form::DEPTH;
      const T *row = source.row<T>(first), *next = first + 1 < depth ? source.row<T>(first + 1) : nullptr;
      Word* to = panels + word * PANEL;
      Size at = 0;
      for (; at + PANEL <= columns; at += PANEL, to += words * PANEL) {
        UNROLLED for (int i = 0; i < PANEL; i += LANES) write(to + i, Form::across(row, next, at + i, LANES));
      }
      for (; at < columns; at += LANES, to += LANES) write(to, Form::across(row, next, at, columns - at));
    }
  });
}

// Packs a right operand of [columns, depth] into panels.
template <class Form> void pack_transposed(Matrix source, Size depth, Size columns, Word* panels) {
  Size words = words_in<Form>(depth);
  Form::with_type(source, [=](auto type) INLINED {
    using T = decltype(type);
    for (Size column = 0; column < columns; column += LANES) {
      const T* rows[LANES];  // the last one repeats, into columns that nobody reads
      for (int i = 0; i < LANES; ++i) rows[i] = source.row<T>(lesser(column + i, columns - 1));
      Word* to = panels + column / PANEL * words * PANEL + column % PANEL;
      for (Size word = 0; word < words; word += LANES) {
        Words block[LANES];
        Size at = word * Form::DEPTH;
        UNROLLED for (int i = 0; i < LANES; ++i) block[i] = Form::along(rows[i] + at, depth - at);
        transpose(block);
        UNROLLED for (int i = 0; i < LANES; ++i) if (word + i < words) write(to + (word + i) * PANEL, block[i]);
      }
    }
  });
}

struct Left {
  const Word* words;
  Size row_step, word_step;
};

struct Right {
  const Word* panels;
  Size panel_words;  // how deep the panels were packed
};

// The fp32 accumulators, with room for whole vectors and for an even number of rows.
struct Sums {
  float* data;
  Size stride;
  bool is_started;  // whether to add to what is there
};

// The cache lines that are needed soon. Tiles prefetch them one at a time as they multiply, which hides the latency.
struct Upcoming {
  const char* const* next = nullptr;
  const char* const* end = nullptr;
};

template <class Form, int ROWS, int VECTORS>
void multiply_tile(const Left& left, const Word* panel, Size words, const Sums& sums, Upcoming& upcoming) {
  Floats tile[ROWS][VECTORS];
  UNROLLED for (int i = 0; i < ROWS; ++i) {
    UNROLLED for (int j = 0; j < VECTORS; ++j)
      tile[i][j] = sums.is_started ? load(sums.data + i * sums.stride + j * LANES) : Floats{};
  }
  const Word* a = left.words;
  const Size row_step = left.row_step, word_step = left.word_step;
  auto step = [&]() INLINED {
    Words b[VECTORS];
    UNROLLED for (int j = 0; j < VECTORS; ++j) b[j] = read<Words>(panel + j * LANES);
    UNROLLED for (int i = 0; i < ROWS; ++i) {
      Words repeated = Words{} + read<Word>(a + i * row_step);
      UNROLLED for (int j = 0; j < VECTORS; ++j) tile[i][j] = Form::accumulate(repeated, b[j], tile[i][j]);
    }
    a += word_step, panel += PANEL;
  };
  const char* const* line = upcoming.next;
  for (Size pair = words / 2, lines = upcoming.end - line; pair > 0; --pair) {
    UNROLLED for (int half = 0; half < 2; ++half) {
      if (lines > 0) __builtin_prefetch(*line++, 0, 2), --lines;
      step();
    }
  }
  if (words % 2) step();
  upcoming.next = line;
  float* to = sums.data;
  const Size stride = sums.stride;
  UNROLLED for (int i = 0; i < ROWS; ++i) {
    UNROLLED for (int j = 0; j < VECTORS; ++j) store(to + i * stride + j * LANES, tile[i][j]);
  }
}

template <class Form, int ROWS, int VECTORS = TILE_VECTORS, class... Arguments>
INLINE void multiply_narrowest_tile(Size columns, Arguments&&... arguments) {
  if constexpr (VECTORS > 1) {
    if (columns <= (VECTORS - 1) * LANES)
      return multiply_narrowest_tile<Form, ROWS, VECTORS - 1>(columns, arguments...);
  }
  multiply_tile<Form, ROWS, VECTORS>(arguments...);
}

// Computes sums = left @ right. With an odd number of rows, one more is read and written.
template <class Form>
void multiply_packed(Left left, Right right, Sums sums, Size rows, Size columns, Size words, Upcoming& upcoming) {
  for (Size row = 0; row < rows; row += TILE_ROWS) {
    Left part{left.words + row * left.row_step, left.row_step, left.word_step};
    for (Size column = 0; column < columns; column += PANEL) {
      const Word* panel = right.panels + column * right.panel_words;
      Sums tile{sums.data + row * sums.stride + column, sums.stride, sums.is_started};
      if (rows - row > 4) multiply_narrowest_tile<Form, 6>(columns - column, part, panel, words, tile, upcoming);
      else if (rows - row > 2) multiply_narrowest_tile<Form, 4>(columns - column, part, panel, words, tile, upcoming);
      else multiply_narrowest_tile<Form, 2>(columns - column, part, panel, words, tile, upcoming);
    }
  }
}

template <class Form> void multiply_packed(Left left, Right right, Sums sums, Size rows, Size columns, Size words) {
  Upcoming nothing;
  multiply_packed<Form>(left, right, sums, rows, columns, words, nothing);
}

// Writes `sums` to a matrix of [rows, columns], or adds them to it if ADDS.
template <bool ADDS> void write_rows(Matrix to, Size rows, Size columns, const float* sums, Size stride) {
  to.with_type([=](auto type) INLINED {
    for (Size i = 0; i < rows; ++i) {
      auto* row = to.row<decltype(type)>(i);
      const float* sum = sums + i * stride;
      for_each_vector(columns, [=](Size at, Size count) INLINED {
        store(row + at, ADDS ? load(sum + at) + load(row + at, count) : load(sum + at), count);
      });
    }
  });
}
