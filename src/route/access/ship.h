/*
 * ship.h
 *	  Decide what another node can evaluate, and write it as SQL.
 */
#ifndef TIPPY_SHIP_H
#define TIPPY_SHIP_H

#include "nodes/parsenodes.h"

/* The state of making one statement for other nodes.  Start with zeroes. */
typedef struct TippyShipping
{
	Index relid;  /* for tippy_ship_expression(): the scanned relation */
	List *types;  /* besides the built-in ones, those that every node has */
	List *params; /* expressions that this node evaluates, for $1 and on */
	bool has_sublinks;
	bool met_parameter; /* some expression has to become one */
} TippyShipping;

/* Every node that has the table has the types of its columns. */
extern void tippy_ship_learn_types(TippyShipping *shipping, Oid table);

/*
 * Each returns a copy that means the same on any node, given the parameters
 * that it adds; or NULL, adding none.  An expression is one that the planner
 * has preprocessed, and its relation becomes the first of a new query.
 */
extern Expr *tippy_ship_expression(TippyShipping *shipping, Expr *expression);
extern Query *tippy_ship_query(TippyShipping *shipping, Query *query);

/* A parameter for a value that the caller will supply. */
extern Expr *tippy_ship_parameter(TippyShipping *shipping, Expr *value);

/* Is this the function of that name in schema tippy? */
extern bool tippy_is_own_function(Oid function, const char *name);

/* Does a constraint or policy, which is not sent but evaluated as that node has it, mean the same there? */
extern bool tippy_ship_definition(Node *expression);

/* Can another node apply the table's policies for this role, or the current one, with no help? */
extern bool tippy_ship_policies(Oid table, Oid role);

/* Can values of this type go from node to node? */
extern bool tippy_ship_carries(Oid type);

/* A range table entry that has no text. */
extern RangeTblEntry *tippy_ship_empty_entry(void);

/* Does the query call a volatile function that might read tables? */
extern bool tippy_ship_may_look_back(Query *query);

/* To be read between tippy_wire_begin_text() and tippy_wire_end_text(). */
extern char *tippy_ship_text(const Query *query);

#endif /* TIPPY_SHIP_H */
