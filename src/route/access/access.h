/*
 * access.h
 *	  What a plan asks of other nodes.
 */
#ifndef TIPPY_ACCESS_H
#define TIPPY_ACCESS_H

#include "nodes/parsenodes.h"

typedef enum TippyAccessKind
{
	TIPPY_ACCESS_SCAN,		/* a table's rows */
	TIPPY_ACCESS_AGGREGATE, /* their partial aggregates */
	TIPPY_ACCESS_WHOLE,		/* the statement, if one far node has all that it needs */
	TIPPY_ACCESS_DIVISIBLE, /* the statement, which each node can run on its own rows */
	TIPPY_ACCESS_INSERT		/* the insertion of one row */
} TippyAccessKind;

typedef struct TippyAccess
{
	TippyAccessKind kind;
	Oid table;		 /* for a statement: the one that it writes to, if any */
	Oid check_as;	 /* the owner of the view through which the table is read */
	Expr *home;		 /* the value, or array of values, of the home column; or NULL */
	Oid key_index;	 /* a unique index whose whole key is given, if any */
	List *key;		 /* its values */
	List *key_types; /* and the types as which they are compared */
	Query *query;
	List *params; /* expressions for the query's parameters */
	bool late;	  /* the expressions above need values from the running plan */
	bool vouched; /* see claims.h */
	int needs;	  /* of a statement's triggers; see triggers.h */
} TippyAccess;

/* Will its nodes be chosen by values that the running plan supplies? */
#define tippy_access_is_keyed_late(access) ((access)->late && ((access)->home != NULL || (access)->key != NIL))

/* To and from a form that can be part of a plan. */
extern List *tippy_access_pack(const TippyAccess *access);
extern TippyAccess *tippy_access_unpack(List *packed);

/* Its parameters, its key and its home value; and a copy with these replaced. */
extern List *tippy_access_expressions(const TippyAccess *access);
extern TippyAccess *tippy_access_with_expressions(const TippyAccess *access, List *expressions);

/* The types of the query's result columns. */
extern List *tippy_access_result_types(const TippyAccess *access);

#endif /* TIPPY_ACCESS_H */
