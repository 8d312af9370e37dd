// Arrays that grow. One starts as zeros, and its owner frees `items`.
#pragma once
#include <stdbool.h>
#include <stdlib.h>

typedef struct {
  void *items;
  size_t count, room;
} array;

// Makes room for `more` items of `size` bytes. False if there is no memory.
static inline bool array_reserve(array *a, size_t more, size_t size) {
  if (a->room - a->count > more) return true;
  size_t room = a->count + a->count / 2 + more + 64;
  void *larger = realloc(a->items, room * size);
  if (larger) *a = (array){larger, a->count, room};
  return larger != NULL;
}
