/*
 * doc.c
 *	  Tell the routing of statements what it cannot know about documents.
 */
#include "postgres.h"

#include "parser/parsetree.h"
#include "rewrite/rewriteHandler.h"
#include "utils/rel.h"

#include "doc/doc.h"
#include "route/access/ship.h"
#include "route/exec/results.h"

/* The column that is this function's first argument, if the expression is such a call. */
static AttrNumber
column_passed_to(Node *expression, const char *function)
{
	FuncExpr *call = (FuncExpr *) expression;

	if (!IsA(call, FuncExpr) || !tippy_is_own_function(call->funcid, function) || !IsA(linitial(call->args), Var))
		return InvalidAttrNumber;
	return linitial_node(Var, call->args)->varattno;
}

/* No update or replacement changes an _id.  So a far document's key needs no check, and the commit can go along. */
static bool
keeps_id(Relation rel, const Query *update, AttrNumber generated)
{
	AttrNumber document = column_passed_to(build_column_default(rel, generated), "doc_id");
	TargetEntry *assignment = get_tle_by_resno(update->targetList, document);

	if (document == InvalidAttrNumber || list_length(update->rtable) != 1)
		return false;
	return assignment == NULL || column_passed_to((Node *) assignment->expr, "doc_update") == document ||
		   column_passed_to((Node *) assignment->expr, "doc_replace") == document;
}

void
tippy_doc_init(void)
{
	tippy_keeps_column_hook = keeps_id;
}
