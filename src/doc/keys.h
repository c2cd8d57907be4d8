/*
 * keys.h
 *	  The keys by which documents are indexed.
 */
#ifndef TIPPY_DOC_KEYS_H
#define TIPPY_DOC_KEYS_H

#include "doc/value.h"

#pragma GCC visibility push(hidden)

/* An index key that is longer than this is cut here, and gets a digest of the whole. */
#define DOC_KEY_PREFIX 512

/* No value has this key.  doc_keys() adds it to those of a field that has several. */
#define DOC_SEVERAL_KEYS DOC_TEXT("\xff")

extern bytea *doc_index_key(const DocTyped *typed);
extern bytea *doc_bytea(DocText bytes);
extern int doc_compare_keys(Datum a, Datum b);

#pragma GCC visibility pop

#endif /* TIPPY_DOC_KEYS_H */
