// Defines SIMD vectors of fp32 for AVX2 and AVX-512, stored as fp32 or bf16. All intrinsics are in this file.
#pragma once

#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define UNROLLED _Pragma("GCC unroll 16")

#ifdef __AVX512F__
constexpr int LANES = 16;
#else
constexpr int LANES = 8;
#endif

using Size = int64_t;
using Bf16 = uint16_t;
using Word = uint32_t;
using Floats = float __attribute__((vector_size(4 * LANES)));
using Words = Word __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Halves = Bf16 __attribute__((vector_size(2 * LANES)));

constexpr float INFINITE = __builtin_inff(), LOG2_E = 1.44269504089f;

template <class T> INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T greater(T a, T b) { return a > b ? a : b; }
INLINE Size blocks_in(Size size, Size block) { return (size + block - 1) / block; }
INLINE Size round_up(Size size, Size block) { return blocks_in(size, block) * block; }
INLINE Floats splat(float value) { return value - Floats{}; }

INLINE Ints lane_numbers() {
  Ints numbers{};
  UNROLLED for (int lane = 0; lane < LANES; ++lane) numbers[lane] = lane;
  return numbers;
}

template <class Vector> INLINE Vector read(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector> INLINE void write(void* to, Vector vector) { memcpy(to, &vector, sizeof vector); }

#ifdef __AVX512F__
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE float sum_of(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE float highest_of(Floats x) { return _mm512_reduce_max_ps(x); }
INLINE Words widen(Halves x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE Halves narrow(Words x) { return (Halves)_mm512_cvtepi32_epi16((__m512i)x); }

// These two touch only the first `bytes`, an even number below 64. The rest reads as zero.
template <class Vector> INLINE Vector read_first(const void* from, Size bytes) {
  __m512i whole = _mm512_maskz_loadu_epi16((1u << bytes / 2) - 1, from);
  return read<Vector>(&whole);
}

template <class Vector> INLINE void write_first(void* to, Vector vector, Size bytes) {
  __m512i whole{};
  write(&whole, vector);
  _mm512_mask_storeu_epi16(to, (1u << bytes / 2) - 1, whole);
}

// Interleaves the lanes of a and b.
INLINE void zip(Words a, Words b, Words& first, Words& second) {
  Ints order = (lane_numbers() >> 1) + (lane_numbers() & 1) * LANES;
  first = (Words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)order, (__m512i)b);
  second = (Words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(order + LANES / 2), (__m512i)b);
}
#else
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE float sum_of(Floats x) {
  x += _mm256_permute2f128_ps(x, x, 1);
  return (x[0] + x[1]) + (x[2] + x[3]);
}

INLINE float highest_of(Floats x) {
  x = _mm256_max_ps(x, _mm256_permute2f128_ps(x, x, 1));
  return greater(greater(x[0], x[1]), greater(x[2], x[3]));
}

INLINE Words widen(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }

INLINE Halves narrow(Words x) {
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}

template <class Vector> INLINE Vector read_first(const void* from, Size bytes) {
  Vector vector{};
  memcpy(&vector, from, bytes);
  return vector;
}

template <class Vector> INLINE void write_first(void* to, Vector vector, Size bytes) { memcpy(to, &vector, bytes); }

INLINE void zip(Words a, Words b, Words& first, Words& second) {
  __m256i low = _mm256_unpacklo_epi32((__m256i)a, (__m256i)b), high = _mm256_unpackhi_epi32((__m256i)a, (__m256i)b);
  first = (Words)_mm256_permute2x128_si256(low, high, 0x20);
  second = (Words)_mm256_permute2x128_si256(low, high, 0x31);
}
#endif

#ifdef __AVX512BF16__
// Rounds to the nearest bf16, with ties to even. Denormals become zero.
INLINE Halves rounded(Floats x) { return (Halves)_mm512_cvtneps_pbh(x); }
INLINE Floats add_pair_products(Words a, Words b, Floats c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
#else
// Rounds to the nearest bf16, with ties to even, exactly as PyTorch does.
INLINE Halves rounded(Floats x) {
  Words bits = (Words)x;
  return narrow(x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Words{} + 0x7fc0);
}
#endif

// Each of the next functions moves a vector, or only `count` elements if those are fewer.
template <class Vector, class T> INLINE Vector read_up_to(const T* from, Size count) {
  bool is_whole = count >= Size(sizeof(Vector) / sizeof(T));
  return __builtin_expect(is_whole, 1) ? read<Vector>(from) : read_first<Vector>(from, count * sizeof(T));
}

template <class Vector, class T> INLINE void write_up_to(T* to, Vector vector, Size count) {
  if (__builtin_expect(count >= Size(sizeof(Vector) / sizeof(T)), 1)) write(to, vector);
  else write_first(to, vector, count * sizeof(T));
}

INLINE Floats load(const float* from, Size count = LANES) { return read_up_to<Floats>(from, count); }
INLINE Floats load(const Bf16* from, Size count = LANES) {
  return (Floats)(widen(read_up_to<Halves>(from, count)) << 16);
}
INLINE void store(float* to, Floats x, Size count = LANES) { write_up_to(to, x, count); }
INLINE void store(Bf16* to, Floats x, Size count = LANES) { write_up_to(to, rounded(x), count); }

// Calls `action(at, count)` for each whole vector of `size` elements, and then for the rest.
template <int WHOLE = LANES, class Action> INLINE void for_each_vector(Size size, Action action) {
  Size at = 0;
  _Pragma("GCC unroll 4") for (; at + WHOLE <= size; at += WHOLE) action(at, WHOLE);
  if (at < size) action(at, size - at);
}

// Returns 2 to the power of x, for x below 127, to 2e-7. It is exactly zero from -127 down, and keeps a NaN.
INLINE Floats power_of_two(Floats x) {
  x = greater(splat(-127), x);
  constexpr float SHIFT = 0x1.8p23f + 127;  // adding it leaves round(x) + 127 in the lowest bits
  Floats shifted = x + SHIFT, fraction = x - (shifted - SHIFT), series = splat(1.5403530e-4f);
  constexpr float TAYLOR[] = {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 2.4022651e-1f, 6.9314718e-1f, 1};
  UNROLLED for (float term : TAYLOR) series = multiply_add(series, fraction, splat(term));
  return series * (Floats)((Words)shifted << 23);
}

INLINE void transpose(Words (&rows)[LANES]) {
  UNROLLED for (int done = 1; done < LANES; done *= 2) {
    Words next[LANES];
    UNROLLED for (int i = 0; i < LANES / 2; ++i) zip(rows[i], rows[i + LANES / 2], next[2 * i], next[2 * i + 1]);
    UNROLLED for (int i = 0; i < LANES; ++i) rows[i] = next[i];
  }
}

// A guard that makes its thread flush denormals to zero. Some CPUs are a hundred times slower with them.
class WithoutDenormals {
 public:
  WithoutDenormals() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~WithoutDenormals() { _mm_setcsr(before); }

 private:
  const unsigned before = _mm_getcsr();
};
