// Implements grouped GEMMs of fp32 or bf16, summed in fp32. Each sum runs through the depth in order, on one thread, so
// the result depends neither on the thread count nor on the other rows.

#include "tiles.h"

// `_Gemm` in gemm.py has the same fields.
struct Gemm {
  Matrix left, right, out;
  Size rows, columns, depth;
  Size right_is_transposed, adds;
  // The groups partition the rows, and each has its own right operand.
  const int32_t* ends;
  Size groups, group_bytes;
};

namespace {

// A block of the right operand takes 256 KiB, and stays in the second-level cache while the rows pass by.
constexpr Size BLOCK_WORDS = 256, BLOCK_COLUMNS = 256, BLOCK_ROWS = 1152;
constexpr Size MOST_ROWS_OF_A_STEP = (PANEL + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS;
constexpr Size LINE_BYTES = 64;
constexpr Size LEAST_WORK_OF_A_THREAD = 1 << 20, LEAST_WORK_OF_A_STEP = 1 << 16;

Gemm group_of(Gemm whole, Size group) {
  Size first = group ? whole.ends[group - 1] : 0, count = whole.ends[group] - first;
  whole.left = whole.left.from(first, 0);
  whole.out = whole.out.from(first, 0), whole.right.data += group * whole.group_bytes, whole.rows = count;
  return whole;
}

// Part of a matrix, as it lies in memory.
struct Region {
  Matrix matrix;
  Size rows, columns;
};

INLINE Region left_region(const Gemm& p, Size row, Size rows, Size at, Size depth) {
  rows = lesser(rows, p.rows - row), depth = lesser(depth, p.depth - at);
  return {p.left.from(row, at), rows, depth};
}

Region right_region(const Gemm& p, Size at, Size depth) {
  depth = lesser(depth, p.depth - at);
  return p.right_is_transposed ? Region{p.right.from(0, at), p.columns, depth}
                               : Region{p.right.from(at, 0), depth, p.columns};
}

// The cache lines for the next tiles to prefetch.
class Lines {
 public:
  // Adds the share of a region's rows that `from` to `to` is of `whole`.
  INLINE void add(const Region& region, Size from, Size to, Size whole) {
    const Matrix matrix = region.matrix;
    const Size in_a_row = blocks_in(region.columns * matrix.element_bytes(), LINE_BYTES);
    const Size end = to * region.rows / whole;
    Size used = count;
    for (Size i = from * region.rows / whole; i < end && used + in_a_row <= MOST; ++i, used += in_a_row) {
      const Addresses first = Addresses{0, 1, 2, 3} * LINE_BYTES + (Size)matrix.row<char>(i);
      for (Size line = 0; line < in_a_row; line += 4) write(lines + used + line, first + line * LINE_BYTES);
    }
    count = used;
  }
  Upcoming upcoming() const { return {lines, lines + count}; }

 private:
  using Addresses = Size __attribute__((vector_size(32)));
  static constexpr Size MOST = 1024;
  const char* lines[MOST + 4];
  Size count = 0;
};

// Computes a block of at most BLOCK_ROWS by BLOCK_COLUMNS. `following` is the block that this thread likely gets next.
template <class Form> void multiply_block(const Gemm& p, const Gemm& following) {
  static thread_local Scratch for_left, for_right, for_sums;
  Word* left = for_left.of<Word>(MOST_ROWS_OF_A_STEP * (BLOCK_WORDS + LANES));
  Word* right = for_right.of<Word>(BLOCK_COLUMNS * BLOCK_WORDS);
  float* all_sums = for_sums.of<float>(BLOCK_ROWS * (BLOCK_COLUMNS + LANES));
  const auto pack_right = p.right_is_transposed ? pack_transposed<Form> : pack<Form>;
  const auto write_out = p.adds ? write_rows<true> : write_rows<false>;
  const Size passes = blocks_in(p.depth, BLOCK_WORDS * Form::DEPTH);
  const Size pass_depth = round_up(blocks_in(p.depth, passes), LANES * Form::DEPTH);
  // Strides are odd numbers of vectors, so that rows fall in different sets of the cache.
  const Size sums_stride = round_up(p.columns, LANES) | LANES;
  // A step multiplies some rows and writes them out. It takes more of them the less work each is.
  const Size tiles = blocks_in(LEAST_WORK_OF_A_STEP, words_in<Form>(pass_depth) * p.columns);
  const Size step = lesser(TILE_ROWS * tiles, MOST_ROWS_OF_A_STEP);

  for (Size at = 0; at < p.depth; at += pass_depth) {
    const Size depth = lesser(pass_depth, p.depth - at), words = words_in<Form>(depth);
    const Size left_stride = round_up(words, LANES) | LANES;
    const bool is_last = at + depth == p.depth;
    const Gemm& next = is_last ? following : p;
    const Size next_at = is_last ? 0 : at + depth;
    const Region next_right = right_region(next, next_at, pass_depth);
    pack_right(right_region(p, at, depth).matrix, depth, p.columns, right);

    for (Size row = 0; row < p.rows; row += step) {
      const Size end = lesser(row + step, p.rows), rows = end - row;
      const Region next_left = end < p.rows ? left_region(p, end, step, at, depth)
                                            : left_region(next, 0, step, next_at, pass_depth);
      copy_rows<Form>(p.left.from(row, at), rows, depth, left, left_stride);

      Lines lines;
      if (is_last) lines.add({p.out, p.rows, p.columns}, row, end, p.rows);
      lines.add(next_left, 0, rows, rows);
      lines.add(next_right, row, end, p.rows);
      Upcoming upcoming = lines.upcoming();
      Sums sums{all_sums + (passes > 1 ? row : 0) * sums_stride, sums_stride, at > 0};
      multiply_packed<Form>({left, left_stride, 1}, {right, words}, sums, rows, p.columns, words, upcoming);
      if (is_last) write_out(p.out.from(row, 0), rows, p.columns, sums.data, sums_stride);
    }
  }
}

// The blocks of a grouped GEMM's result, numbered by group, then row, then column.
struct Blocks {
  const Gemm& whole;
  Size rows = BLOCK_ROWS, columns = BLOCK_COLUMNS;

  Size across() const { return blocks_in(whole.columns, columns); }
  // The largest group is not known here, so most groups leave some of their numbers empty.
  Size down() const { return blocks_in(whole.rows, rows); }
  Size count() const { return whole.groups * down() * across(); }

  Gemm operator[](Size number) const {
    Gemm p = group_of(whole, number / across() / down());
    Size row = number / across() % down() * rows, column = number % across() * columns;
    if (row >= p.rows) return {};
    p.left = p.left.from(row, 0);
    p.right = p.right_is_transposed ? p.right.from(column, 0) : p.right.from(0, column);
    p.out = p.out.from(row, column);
    p.rows = lesser(rows, p.rows - row), p.columns = lesser(columns, p.columns - column);
    return p;
  }

  // Multiplies every `step`th block, from `first` up to `end`.
  void multiply(Size first, Size end, Size step) const {
    auto run = whole.left.is_bf16 && whole.right.is_bf16 ? multiply_block<Pairs> : multiply_block<Singles>;
    Gemm current{};
    for (Size number = first; number < end; number += step) {
      Gemm next = (*this)[number];
      if (!next.rows) continue;
      if (current.rows) run(current, next);
      current = next;
    }
    if (current.rows) run(current, {});
  }
};

}  // namespace

extern "C" void multiply_groups(const Gemm* gemm, Size threads) {
  const Gemm& p = *gemm;
  threads = lesser(threads, 1 + p.rows * p.columns * p.depth / LEAST_WORK_OF_A_THREAD);
  Blocks blocks{p};
  if (p.out.index) {  // groups may add to the same row, so threads share out the columns alone
    blocks.columns = lesser(BLOCK_COLUMNS, round_up(blocks_in(p.columns, threads), LANES));
#pragma omp parallel for num_threads(threads) if (threads > 1)
    for (Size first = 0; first < blocks.across(); ++first) blocks.multiply(first, blocks.count(), blocks.across());
    return;
  }
  const Size shares = threads > 1 ? 4 * threads : 1;
  while (blocks.count() < shares && (blocks.rows > 96 || blocks.columns > PANEL)) {
    if (blocks.rows > greater<Size>(blocks.columns, 96)) blocks.rows = round_up(blocks.rows / 2, 48);
    else blocks.columns /= 2;
  }
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (threads > 1)
  for (Size share = 0; share < shares; ++share)
    blocks.multiply(blocks.count() * share / shares, blocks.count() * (share + 1) / shares, 1);
}
