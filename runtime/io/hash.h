// Hashing text into ids: 64-bit FNV-1a, then a mix that spreads it over the low bits. Trained tables depend on these
// values, so they must never change.
#pragma once
#include <stddef.h>
#include <stdint.h>

static inline uint64_t moe_hash_more(uint64_t hash, uint64_t value) { return (hash ^ value) * 0x100000001b3u; }

// `kind` seeds the hash, so that the same text gets different ids in different roles.
static inline uint64_t moe_hash_start(uint64_t kind) { return moe_hash_more(0xcbf29ce484222325u, kind); }

// ASCII letters count as lower case.
static inline uint64_t moe_hash_text(uint64_t hash, const char *text, size_t length) {
  for (size_t i = 0; i < length; i++) {
    unsigned byte = (unsigned char)text[i];
    hash = moe_hash_more(hash, byte >= 'A' && byte <= 'Z' ? byte + ('a' - 'A') : byte);
  }
  return hash;
}

static inline int64_t moe_bucket(uint64_t hash, int64_t buckets) {
  hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15u;
  return (int64_t)((hash ^ hash >> 29) % (uint64_t)buckets);
}
