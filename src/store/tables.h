/*
 * tables.h
 *	  What direct readers need of LevelDB's library.
 */
#ifndef TIPPY_TABLES_H
#define TIPPY_TABLES_H

#include "store/engine.h"

#ifdef __cplusplus
#include <vector>

#include <leveldb/db.h>

namespace tippy
{

/* The deepest level first, since it has most of the keys. */
std::vector<TippyTable> tables_in_use(leveldb::DB *db);

} // namespace tippy

extern "C"
#endif

	/* Ask one of a table's bloom filters. */
	bool
	tippy_filter_may_match(const char *filter, size_t size, const char *key, size_t key_length);

#endif /* TIPPY_TABLES_H */
