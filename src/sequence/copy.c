/*
 * copy.c
 *	  COPY FROM into a table whose defaults draw from a shared sequence.
 *
 * COPY evaluates defaults without the planner, and offers no hook between
 * preparing and running them.  So we take its steps ourselves, and redirect the
 * defaults in between.  Whatever must be refused is left to PostgreSQL, which
 * does that before it reads a row.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_authid.h"
#include "commands/copyfrom_internal.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "optimizer/optimizer.h"
#include "parser/parse_coerce.h"
#include "parser/parse_collate.h"
#include "parser/parse_expr.h"
#include "parser/parse_relation.h"
#include "rewrite/rewriteHandler.h"
#include "utils/acl.h"
#include "utils/rel.h"
#include "utils/rls.h"

#include "common/compat.h"
#include "sequence/internal.h"

/* With the option DEFAULT, the input may ask for the default of a listed column too. */
static bool
evaluates_default(const CopyStmt *command, List *listed, Form_pg_attribute column)
{
	ListCell *cell;

	if (column->attisdropped || column->attgenerated)
		return false;
	foreach (cell, command->options)
		if (strcmp(lfirst_node(DefElem, cell)->defname, "default") == 0)
			return true;
	return !list_member_int(listed, column->attnum);
}

/* The columns whose defaults must be redirected; a sequence that is named by a computed value may be shared. */
static List *
drawing_columns(const CopyStmt *command, Relation rel, List *listed)
{
	List *columns = NIL;

	for (int i = 0; i < RelationGetNumberOfAttributes(rel); i++)
	{
		Node *value;
		List *sequences;
		bool shared;
		ListCell *cell;

		if (!evaluates_default(command, listed, TupleDescAttr(RelationGetDescr(rel), i)))
			continue;
		value = build_column_default(rel, i + 1);
		sequences = tippy_sequences_in(value);
		shared = sequences == NIL && !equal(value, tippy_redirect(value));
		foreach (cell, sequences)
			shared |= tippy_shared_sequence(lfirst_oid(cell)) != NULL;
		if (shared)
			columns = lappend_int(columns, i + 1);
	}
	return columns;
}

static bool
is_permitted(const CopyStmt *command, Relation rel, List *listed)
{
	Oid relid = RelationGetRelid(rel);
	ListCell *cell;

	if (XactReadOnly || check_enable_rls(relid, InvalidOid, false) == RLS_ENABLED)
		return false;
	if (command->filename != NULL &&
		!has_privs_of_role(GetUserId(),
						   command->is_program ? ROLE_PG_EXECUTE_SERVER_PROGRAM : ROLE_PG_READ_SERVER_FILES))
		return false;

	if (pg_class_aclcheck(relid, GetUserId(), ACL_INSERT) == ACLCHECK_OK)
		return true;
	foreach (cell, listed)
		if (pg_attribute_aclcheck(relid, (AttrNumber) lfirst_int(cell), GetUserId(), ACL_INSERT) != ACLCHECK_OK)
			return false;
	return listed != NIL;
}

/* Analyze the WHERE clause, if any.  Returns false if it reads what COPY has not computed by then. */
static bool
analyze_filter(ParseState *state, ParseNamespaceItem *item, Relation rel, Node **filter)
{
	Bitmapset *read = NULL;

	if (*filter == NULL)
		return true;
	addNSItemToQuery(state, item, false, true, true);
	*filter = coerce_to_boolean(state, transformExpr(state, *filter, EXPR_KIND_COPY_WHERE), "WHERE");
	assign_expr_collations(state, *filter);

	pull_varattnos(*filter, item->p_rtindex, &read);
	for (int i = 0; i < RelationGetNumberOfAttributes(rel); i++)
		if (TupleDescAttr(RelationGetDescr(rel), i)->attgenerated &&
			(bms_is_member(i + 1 - FirstLowInvalidHeapAttributeNumber, read) ||
			 bms_is_member(-FirstLowInvalidHeapAttributeNumber, read)))
			return false;

	*filter = (Node *) make_ands_implicit(expression_planner((Expr *) tippy_redirect(*filter)));
	return true;
}

static ExprState **
default_of(CopyFromState copy, int column)
{
	for (int i = 0; !TIPPY_COPY_DEFAULTS_BY_COLUMN && i < copy->num_defaults; i++)
		if (copy->defmap[i] == column - 1)
			return &copy->defexprs[i];
	return &copy->defexprs[column - 1];
}

bool
tippy_copy_with_sequences(CopyStmt *command, const char *text, QueryEnvironment *environment, uint64 *processed)
{
	Relation rel = table_openrv(command->relation, RowExclusiveLock);
	List *listed = CopyGetAttnums(RelationGetDescr(rel), rel, command->attlist);
	List *columns = drawing_columns(command, rel, listed);
	ParseState *state = make_parsestate(NULL);
	Node *filter = copyObject(command->whereClause);
	bool runs;

	state->p_sourcetext = text;
	state->p_queryEnv = environment;
	runs = columns != NIL && is_permitted(command, rel, listed) &&
		   analyze_filter(state, addRangeTableEntryForRelation(state, rel, RowExclusiveLock, NULL, false, false), rel,
						  &filter);
	if (runs)
	{
		CopyFromState copy = BeginCopyFrom(state, rel, filter, command->filename, command->is_program, NULL,
										   command->attlist, command->options);
		ListCell *cell;

		foreach (cell, columns)
		{
			ExprState **value = default_of(copy, lfirst_int(cell));

			*value = ExecInitExpr((Expr *) tippy_redirect((Node *) (*value)->expr), NULL);
		}
		*processed = CopyFrom(copy);
		EndCopyFrom(copy);
	}
	free_parsestate(state);
	table_close(rel, NoLock);
	return runs;
}
