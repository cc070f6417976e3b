// The two passes of an optimizer step: measuring the gradient, and AdamW with all that follows it.

#include "vectors.h"

// `_Measure` and `_AdamW` in update.py have the same fields.
struct Measure {
  const float* grads;
  Size count, part_size;
  double* parts;  // for each part: the sum of squares, and how many are not zero
};

struct AdamW {
  float *master, *grads, *mean, *square;
  Bf16* weights;  // null where the master weights are the model's own
  Size count;
  float grad_scale, mean_rate, square_rate, spread_scale, eps, kept, step_size;
};

extern "C" void measure_gradients(const Measure* m, Size threads) {
  constexpr Size ROW = 128;  // shards start at multiples of this, so that no way of sharding changes an fp32 sum
  const Size parts = blocks_in(m->count, m->part_size);
#pragma omp parallel for num_threads(threads) if (threads > 1 && parts > 1)
  for (Size part = 0; part < parts; ++part) {
    const Size end = lesser(m->count, (part + 1) * m->part_size);
    double total = 0;
    Ints nonzeros{};
    for (Size first = part * m->part_size; first < end; first += ROW) {
      Floats squares{};
      for (Size at = first; at < lesser(end, first + ROW); at += LANES) {
        Floats grad = load(m->grads + at, end - at);
        squares = multiply_add(grad, grad, squares), nonzeros -= grad != 0;
      }
      total += sum_of(squares);
    }
    m->parts[2 * part] = total, m->parts[2 * part + 1] = sum_of(__builtin_convertvector(nonzeros, Floats));
  }
}

extern "C" void adamw(const AdamW* arguments, Size threads) {
  const AdamW a = *arguments;
#pragma omp parallel for num_threads(threads) firstprivate(a) if (threads > 1 && a.count > 1 << 15)
  for (Size at = 0; at < a.count; at += LANES) {
    const Size count = a.count - at;
    const Floats raw = load(a.grads + at, count), grad = raw * a.grad_scale;
    Floats mean = load(a.mean + at, count), square = load(a.square + at, count);
    mean = multiply_add(grad - mean, splat(a.mean_rate), mean);
    square = multiply_add(grad * grad - square, splat(a.square_rate), square);
    const Floats spread = multiply_add(square_root(square), splat(a.spread_scale), splat(a.eps));
    const Floats master = load(a.master + at, count) * a.kept - mean * a.step_size / spread;
    store(a.mean + at, mean, count), store(a.square + at, square, count), store(a.master + at, master, count);
    store(a.grads + at, Floats{}, count);
    if (a.weights) write_up_to(a.weights + at, rounded(master), count);
  }
}
