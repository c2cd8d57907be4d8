/*
 * fetch.c
 *	  Choose the nodes for an access, and read them all.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "nodes/nodeFuncs.h"
#include "port/pg_bitutils.h"
#include "tcop/pquery.h"
#include "utils/array.h"
#include "utils/lsyscache.h"

#include "common/compat.h"
#include "keys/home.h"
#include "route/access/ship.h"
#include "route/exec/fetch.h"
#include "route/exec/lookup.h"
#include "route/xact/serial.h"

void
tippy_fetch_set_nodes(TippyFetch *fetch, TippyNodeSet nodes)
{
	TippyNodeSet self = TIPPY_NODE_BIT(tippy_map()->self);

	if (fetch->near != NULL)
		nodes = tippy_near_servers(fetch->near, fetch->primaries = nodes);
	fetch->far_nodes = nodes & ~self;
	fetch->reaches_self = (nodes & self) != 0;
}

TippyFetch *
tippy_fetch_create(const TippyAccess *access, const QueryDesc *query_desc)
{
	TippyFetch *fetch = palloc0(sizeof(TippyFetch));

	fetch->context = CurrentMemoryContext;
	fetch->access = access;
	fetch->query_desc = query_desc;
	fetch->viewpoint.command = query_desc->snapshot->curcid;
	fetch->near = tippy_view_current() ? tippy_view_current()->near : NULL;
	tippy_fetch_set_nodes(fetch, tippy_map()->primaries);
	return fetch;
}

bool
tippy_fetch_wants_lookup(const TippyFetch *fetch)
{
	return fetch->access->key != NIL && fetch->near == NULL &&
		   pg_popcount64(fetch->far_nodes) + fetch->reaches_self > 1;
}

static ExprState *
compile(TippyFetch *fetch, Expr *expression, ExprContext *econtext)
{
	MemoryContext caller = MemoryContextSwitchTo(fetch->context);
	ExprState *state = ExecInitExprWithParams(expression, econtext->ecxt_param_list_info);

	MemoryContextSwitchTo(caller);
	return state;
}

void
tippy_fetch_locate(TippyFetch *fetch, ExprContext *econtext)
{
	Expr *home = fetch->access->home;
	TippyNodeSet nodes = 0;
	MemoryContext caller;
	Oid type = exprType((Node *) home);
	Datum value;
	bool isnull;
	Datum *keys = &value;
	bool *nulls = &isnull;
	int count = 1;

	if (home == NULL)
		return;
	if (fetch->home == NULL)
		fetch->home = compile(fetch, home, econtext);

	caller = MemoryContextSwitchTo(econtext->ecxt_per_tuple_memory);
	value = ExecEvalExpr(fetch->home, econtext, &isnull);
	if (!isnull && type_is_array_domain(type))
	{
		ArrayType *array = DatumGetArrayTypeP(value);
		int16 length;
		bool byval;
		char align;

		type = ARR_ELEMTYPE(array);
		get_typlenbyvalalign(type, &length, &byval, &align);
		deconstruct_array(array, type, length, byval, align, &keys, &nulls, &count);
	}
	MemoryContextSwitchTo(caller);

	fetch->all_named = true;
	for (int i = 0; i < count; i++)
	{
		TippyNodeId primary;

		if (nulls[i])
			continue;
		primary = tippy_home_node(fetch->access->table, keys[i], type);
		fetch->all_named &= primary != TIPPY_NO_NODE;
		nodes |= primary != TIPPY_NO_NODE ? TIPPY_NODE_BIT(primary) : tippy_map()->primaries;
	}

	/* With no value to look for, the local plan says what no rows amount to. */
	tippy_fetch_set_nodes(fetch, nodes != 0 ? nodes : TIPPY_NODE_BIT(tippy_map()->self));
}

void
tippy_fetch_put_params(TippyFetch *fetch, ExprContext *econtext, StringInfo out)
{
	MemoryContext caller = MemoryContextSwitchTo(fetch->context);
	ListCell *cell;

	if (fetch->query == NULL)
	{
		foreach (cell, fetch->access->params)
			fetch->params = lappend(fetch->params, compile(fetch, lfirst(cell), econtext));
		fetch->query = tippy_remote_query(fetch->access, fetch->query_desc->plannedstmt);
	}

	MemoryContextSwitchTo(econtext->ecxt_per_tuple_memory);
	foreach (cell, fetch->params)
	{
		bool isnull;
		Datum value = ExecEvalExpr(lfirst(cell), econtext, &isnull);

		tippy_wire_put_value(out, &fetch->query->params[foreach_current_index(cell)], value, isnull);
	}
	MemoryContextSwitchTo(caller);
}

void
tippy_fetch_prepare(TippyFetch *fetch, ExprContext *econtext)
{
	MemoryContext caller = MemoryContextSwitchTo(fetch->context);
	TippyNodeId self = tippy_map()->self;

	if (fetch->access->late)
	{
		tippy_fetch_set_nodes(fetch, tippy_map()->primaries);
		tippy_fetch_locate(fetch, econtext);
		if (tippy_fetch_wants_lookup(fetch) && tippy_lookup_here(fetch, econtext) == self)
			tippy_fetch_set_nodes(fetch, TIPPY_NODE_BIT(self));
	}

	if (fetch->reaches_self)
		tippy_serial_use(self);
	if (fetch->far_nodes != 0)
	{
		initStringInfo(&fetch->values);
		tippy_fetch_put_params(fetch, econtext, &fetch->values);
	}
	fetch->open = true;
	fetch->read = false;
	MemoryContextSwitchTo(caller);
}

void
tippy_fetch_move(TippyFetch *fetch, TippyFetch *copy)
{
	*copy = *fetch;
	fetch->values.data = NULL;
	fetch->open = false;
}

static void
close_first_cursor(TippyFetch *fetch)
{
	TippyCursor *cursor = linitial(fetch->cursors);

	fetch->cursors = list_delete_first(fetch->cursors);
	tippy_cursor_close(cursor);
}

void
tippy_fetch_send(TippyFetch *fetch)
{
	MemoryContext caller = MemoryContextSwitchTo(fetch->context);

	/* A cursor may be fetched from within a later savepoint. */
	int level = ActivePortal && ActivePortal->queryDesc == fetch->query_desc ? ActivePortal->createLevel :
																			   GetCurrentTransactionNestLevel();

	while (fetch->cursors != NIL)
		close_first_cursor(fetch);
	foreach_node_id (node, fetch->far_nodes)
		fetch->cursors = lappend(fetch->cursors, tippy_cursor_open(node, fetch->query, &fetch->viewpoint,
																   &fetch->values, level, fetch->alone));
	MemoryContextSwitchTo(caller);
}

bool
tippy_fetch_next(TippyFetch *fetch, Datum *values, bool *nulls)
{
	for (; fetch->cursors != NIL; close_first_cursor(fetch))
		if (tippy_cursor_next(linitial(fetch->cursors), values, nulls))
			return true;
	return false;
}

TippyNodeId
tippy_fetch_node(const TippyFetch *fetch)
{
	return tippy_cursor_node(linitial(fetch->cursors));
}

void
tippy_fetch_close(TippyFetch *fetch)
{
	while (fetch->cursors != NIL)
		close_first_cursor(fetch);
	if (fetch->values.data)
		pfree(fetch->values.data);
	fetch->values.data = NULL;
	fetch->open = false;
}

void
tippy_fetch_explain(TippyFetch *fetch, ExplainState *es)
{
	const TippyMap *map = tippy_map();
	List *names = NIL;

	if (fetch->access->kind == TIPPY_ACCESS_INSERT || tippy_access_is_keyed_late(fetch->access))
		ExplainPropertyText("Nodes", "by key, as the plan runs", es);
	else if (fetch->far_nodes != 0 || fetch->reaches_self)
	{
		foreach_node_id (node, fetch->far_nodes | (fetch->reaches_self ? TIPPY_NODE_BIT(map->self) : 0))
			names = lappend(names, pstrdup(NameStr(map->nodes[node].name)));
		ExplainPropertyList("Nodes", names, es);
		tippy_near_explain(fetch->near, fetch->primaries, es);
	}

	if (es->verbose && fetch->far_nodes != 0)
	{
		char *text = tippy_ship_text(fetch->access->query);

		/* The deparser breaks lines before each clause. */
		for (char *c = text; es->format == EXPLAIN_FORMAT_TEXT && *c; c++)
			if (*c == '\n')
				*c = ' ';
		ExplainPropertyText("Remote SQL", text + strspn(text, " "), es);
	}
}
