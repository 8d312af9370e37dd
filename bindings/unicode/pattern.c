#include "pattern.h"

// Entries of the backtracking stack, which Oniguruma would not limit. A plain repeat takes one for each character.
enum { MIN_STACK_LIMIT = 1 << 20, STACK_LIMIT_PER_BYTE = 2 };

search search_begin(const pattern *p, const char *text, size_t length) {
  onig_set_match_stack_limit_size_of_match_param(p->limits, MIN_STACK_LIMIT + STACK_LIMIT_PER_BYTE * (unsigned)length);
  return (search){.pattern = p, .text = text, .length = (int)length, .end = -1};
}

static bool is_inside_character(const search *s, int at) { return at < s->length && (s->text[at] & 0xc0) == 0x80; }

bool search_next(search *s) {
  const pattern *p = s->pattern;
  const OnigUChar *text = (const OnigUChar *)s->text, *end = text + s->length;
  if (s->length == 0 || s->end == s->length) return false;
  for (const OnigUChar *at = text + (s->end > 0 ? s->end : 0);; at += ONIGENC_MBC_ENC_LEN(ONIG_ENCODING_UTF8, at)) {
    int result = onig_search_with_param(p->regex, text, end, at, end, p->match, ONIG_OPTION_NONE, p->limits);
    if (result < 0 && result != ONIG_MISMATCH) s->error = result;
    if (result < 0) return false;
    if (p->match->end[0] > s->end) break;
    if (at == end) return false;
  }
  s->first = p->match->beg[0];
  s->end = p->match->end[0];
  // The pieces go on to other patterns unchecked.
  if (is_inside_character(s, s->first) || is_inside_character(s, s->end)) s->error = ONIGERR_INVALID_CODE_POINT_VALUE;
  return !s->error;
}
