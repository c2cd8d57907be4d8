/*
 * sequence.h
 *	  Sequences that every node draws from.
 */
#ifndef TIPPY_SEQUENCE_H
#define TIPPY_SEQUENCE_H

#include "access/attnum.h"
#include "lib/stringinfo.h"
#include "nodes/pg_list.h"

/* Call before the other layers install their hooks, so that these run innermost. */
extern void tippy_sequence_init(void);

/*
 * Call on one node, once a schema change has run on all, with the shared
 * relations that it created, changed or made shared.  This sets up or restarts
 * their sequences, and settles the tables' home columns.  "statement" may be NULL.
 */
extern void tippy_sequences_follow(List *relids, Node *statement);

/* The serial or identity column that is a table's home column, or would be if it were shared, and its sequence. */
extern AttrNumber tippy_serial_key(Oid table, Oid *sequence);

/* What a joining node needs beyond the definitions.  Call while the schema cannot change. */
extern void tippy_sequences_put(StringInfo out);
extern void tippy_sequences_get(StringInfo in);

#endif /* TIPPY_SEQUENCE_H */
