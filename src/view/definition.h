/*
 * definition.h
 *	  A view's query, taken apart into the stages that maintain it.
 *
 * Each table in FROM is an "input", also if it is there twice.  The stages are
 * ordinary queries in which a tuplestore stands for each input.
 */
#ifndef TIPPY_VIEW_DEFINITION_H
#define TIPPY_VIEW_DEFINITION_H

#include "executor/tuptable.h"
#include "nodes/parsenodes.h"
#include "nodes/plannodes.h"
#include "utils/tuplestore.h"

#define TIPPY_MAX_INPUTS 16

/* The columns that follow a table's own in the rows of an input. */
typedef enum TippyTag
{
	TIPPY_TAG_KEY,	  /* uuid: with the next, the row's identity */
	TIPPY_TAG_SERIAL, /* int8 */
	TIPPY_TAG_HOLDER, /* int4: the node that its key names */
	TIPPY_TAG_ORDER,  /* int8: which of several reports on the row counts */
	TIPPY_TAGS
} TippyTag;

typedef struct TippyStage
{
	Query *query;
	PlannedStmt *plan; /* made when it first runs */
} TippyStage;

typedef struct TippyInput
{
	Oid relid;
	bool inherits;
	Index rtindex;
	List *attnums;	  /* the table's columns that the query uses, in their order */
	TupleDesc stored; /* those columns */
	TupleDesc tagged; /* and the tags */

	/*
	 * Passes the rows that meet the input's own conditions, tagged, and followed
	 * by a hash of each expression that it is joined by.  "partners" has the other
	 * input for each hash.  If the input "expands", a row can come out many times.
	 */
	TippyStage filter;
	List *partners;
	bool expands;
} TippyInput;

typedef enum TippyReduction
{
	TIPPY_GROUP_KEY,
	TIPPY_GROUP_DEPENDENT, /* a column that a grouped primary key determines */
	TIPPY_GROUP_COUNT,
	TIPPY_GROUP_SUM,
	TIPPY_GROUP_AVERAGE,
	TIPPY_GROUP_EXTREME
} TippyReduction;

/* What a grouped view does with one column of its main stage. */
typedef struct TippyGroupColumn
{
	TippyReduction reduction;
	Expr *expression; /* as the query has it */
	Oid opno;		  /* a key's equality, or the order in which an extreme comes first */
	Oid collation;
} TippyGroupColumn;

typedef struct TippyDefinition
{
	Oid view;
	MemoryContext context;
	uint64 generation;
	List *functions;	/* that it calls */
	uint64 fingerprint; /* changes with those, and with its composite types and domains */

	int ninputs;
	TippyInput inputs[TIPPY_MAX_INPUTS];

	/* The query up to its grouping.  Without one, this yields the view's rows. */
	TippyStage main;

	/* "having" and "outputs" are over a row that has the value of each group column. */
	bool grouped;
	bool single_group;
	List *group_columns;
	Expr *having;
	List *outputs;
} TippyDefinition;

/* analyze.c.  These raise 0A000 for a query that cannot be maintained.  They run no user's code. */

extern TippyDefinition *tippy_view_analyze(const Query *query);

/* The result is cached, and lasts until the next call. */
extern TippyDefinition *tippy_view_definition(Oid view);

/* limits.c */

extern void tippy_view_refuse(const char *construct, const char *hint) __attribute__((noreturn));
extern void tippy_view_check_clauses(const Query *query);
extern void tippy_view_check_expressions(List *expressions);

/* The tables that hold an input's rows, unlocked.  Raises unless all are logged tippy tables. */
extern List *tippy_input_tables(const TippyInput *input);

/* In a cluster, raise unless every node has the view, since each must feed it. */
extern void tippy_view_check_shared(Oid view);

/* uses.c */

/* What a call passes, without names, followed by the defaults that it relies on. */
extern List *tippy_view_call_arguments(const FuncExpr *call);

/* Fill in the functions and the fingerprint. */
extern void tippy_view_note_uses(TippyDefinition *definition, List *expressions);

/* rights.c */

/* Why a role cannot run the query over all rows of its tables, or NULL; and the same as an error. */
extern const char *tippy_view_missing_right(const TippyDefinition *definition, Oid role);
extern void tippy_view_check_rights(const TippyDefinition *definition, Oid role);

/* stage.c */

/* Called in a memory context that is reset after each row. */
typedef void (*TippyRowSink)(TupleTableSlot *row, void *argument);

/* Run a stage over tagged rows.  "rows" has an entry for each input, which is NULL if the stage does not read it. */
extern void tippy_stage_run(TippyDefinition *definition, TippyStage *stage, Tuplestorestate **rows, TippyRowSink sink,
							void *argument);

/* A range table entry that reads those rows. */
extern RangeTblEntry *tippy_stage_input(const TippyDefinition *definition, int number);

#endif /* TIPPY_VIEW_DEFINITION_H */
