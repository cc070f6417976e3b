// Defines a matrix as Python passes it, and a thread's scratch memory.
#pragma once

#include "vectors.h"

// `Matrix` in library.py has the same fields. The elements of a row are adjacent.
struct Matrix {
  char* data;
  Size row_bytes, is_bf16;
  const int64_t* index;  // if given, row i is row index[i] of the data

  INLINE Size element_bytes() const { return is_bf16 ? 2 : 4; }
  template <class T> INLINE T* row(Size i) const { return (T*)(data + (index ? index[i] : i) * row_bytes); }

  INLINE Matrix from(Size first_row, Size first_column) const {
    char* start = data + first_column * element_bytes();
    if (index) return {start, row_bytes, is_bf16, index + first_row};
    return {start + first_row * row_bytes, row_bytes, is_bf16, nullptr};
  }

  // Calls `action` with a value of the elements' type.
  template <class Action> INLINE void with_type(Action action) const { is_bf16 ? action(Bf16{}) : action(float{}); }
};

template <class T> INLINE Matrix matrix_at(T* data, Size stride) {
  return {(char*)data, stride * Size(sizeof(T)), sizeof(T) == 2, nullptr};
}

// A buffer that is kept from call to call as a thread_local, since fresh pages cost more than a small matmul.
class Scratch {
 public:
  ~Scratch() { delete[] vectors; }

  template <class T> T* of(Size count) {
    Size wanted = blocks_in(count * sizeof(T), sizeof(Floats));
    if (wanted > capacity) {
      delete[] vectors;
      vectors = new Floats[capacity = wanted];
    }
    return (T*)vectors;
  }

 private:
  Floats* vectors = nullptr;
  Size capacity = 0;
};
