/*
 * internal.h
 *	  What the files of src/sequence offer to each other.
 */
#ifndef TIPPY_SEQUENCE_INTERNAL_H
#define TIPPY_SEQUENCE_INTERNAL_H

#include "catalog/pg_sequence.h"
#include "nodes/parsenodes.h"
#include "utils/queryenvironment.h"

#include "keys/registry.h"

/* What SELECT shows of a sequence. */
typedef struct TippyPosition
{
	int64 value;
	bool called;
} TippyPosition;

/* native.c */

extern FormData_pg_sequence tippy_sequence_form(Oid sequence);

/* The ordinal of the last value that the sequence may issue. */
extern int64 tippy_sequence_limit(const FormData_pg_sequence *form);

/* The entry of a shared sequence; NULL for any other relation. */
extern const TippyKeySource *tippy_shared_sequence(Oid relid);

/* PostgreSQL's own state of a sequence.  Unlike setval(), setting it is undone by a rollback. */
extern TippyPosition tippy_native_get(Oid sequence);
extern void tippy_native_set(Oid sequence, TippyPosition position);
extern void tippy_native_seal(Oid sequence);

/* values.c */

extern void tippy_values_init(void);
extern void tippy_values_discard(void);

/* Where a shared sequence stands: at the furthest value that any node has issued. */
extern TippyPosition tippy_sequence_position(const TippyKeySource *source);

/* redirect.c */

extern void tippy_redirect_init(void);

/* A copy of an expression or query that calls tippy's functions for sequences in place of PostgreSQL's. */
extern Node *tippy_redirect(Node *node);

/* The sequences that an expression draws from by name. */
extern List *tippy_sequences_in(Node *expression);

/* Does an expression, as parsed, call nextval() or its kin?  If "redirect", make it call tippy's. */
extern bool tippy_raw_calls(Node *expression, bool redirect);

/* copy.c */

/* Run a COPY FROM whose defaults draw from a shared sequence.  Returns false, having done nothing, for any other. */
extern bool tippy_copy_with_sequences(CopyStmt *command, const char *text, QueryEnvironment *environment,
									  uint64 *processed);

/* number.c */

extern void tippy_numbering_init(void);

/* Around an ALTER TABLE, and after each sequence that it creates.  "end" is due if "begin" returned true. */
extern bool tippy_numbering_begin(const AlterTableStmt *command);
extern void tippy_numbering_add(const CreateSeqStmt *command);
extern void tippy_numbering_end(void);

/* borrow.c, follow.c */

extern void tippy_borrow_init(void);
extern void tippy_follow_init(void);

/* The shared tables among a relation and its partitions or children. */
extern List *tippy_shared_members(Oid relid);

#endif /* TIPPY_SEQUENCE_INTERNAL_H */
