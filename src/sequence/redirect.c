/*
 * redirect.c
 *	  Have plans call tippy's functions for sequences in place of PostgreSQL's.
 *
 * The catalogs keep the plain calls, so defaults dump and display as they were
 * written.  Whether a sequence is shared is decided when a function runs.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/planner.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/formatting.h"
#include "utils/syscache.h"

#include "sequence/internal.h"

static const char *const function_names[] = {"nextval", "currval", "lastval", "setval"};

static planner_hook_type next_planner;
static needs_fmgr_hook_type next_needs_fmgr_hook;

static bool
is_redirected(Oid function)
{
	switch (function)
	{
		case F_NEXTVAL:
		case F_CURRVAL:
		case F_LASTVAL:
		case F_SETVAL_REGCLASS_INT8:
		case F_SETVAL_REGCLASS_INT8_BOOL:
		case F_PG_SEQUENCE_LAST_VALUE:
#ifdef F_PG_GET_SEQUENCE_DATA
		case F_PG_GET_SEQUENCE_DATA:
#endif
			return true;
		default:
			return false;
	}
}

/* The function in schema tippy with the arguments of a built-in one, and its name unless another is given. */
static Oid
counterpart(Oid function, const char *name)
{
	HeapTuple tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	Form_pg_proc builtin = (Form_pg_proc) GETSTRUCT(tuple);
	Oid found =
		GetSysCacheOid3(PROCNAMEARGSNSP, Anum_pg_proc_oid, CStringGetDatum(name ? name : NameStr(builtin->proname)),
						PointerGetDatum(&builtin->proargtypes), ObjectIdGetDatum(get_namespace_oid("tippy", true)));

	ReleaseSysCache(tuple);
	return OidIsValid(found) ? found : function;
}

static FuncExpr *
call_for(Oid sequence, Oid function, Oid type, CoercionForm form)
{
	Const *argument = makeConst(REGCLASSOID, -1, InvalidOid, sizeof(Oid), ObjectIdGetDatum(sequence), false, true);

	return makeFuncExpr(function, type, list_make1(argument), InvalidOid, InvalidOid, form);
}

/* The call's form, which the parser gives only to built-in functions, tells tippy_nextval() what it is for. */
static Node *
identity_call(const NextValueExpr *next)
{
	FuncExpr *call = call_for(next->seqid, counterpart(F_NEXTVAL, NULL), INT8OID, COERCE_SQL_SYNTAX);

	if (next->typeId == INT8OID)
		return (Node *) call;
	return (Node *) makeFuncExpr(next->typeId == INT4OID ? F_INT4_INT8 : F_INT2_INT8, next->typeId, list_make1(call),
								 InvalidOid, InvalidOid, COERCE_IMPLICIT_CAST);
}

static bool
reads_shared_sequence(const RangeTblEntry *rte)
{
	return rte->rtekind == RTE_RELATION && rte->relkind == RELKIND_SEQUENCE &&
		   tippy_shared_sequence(rte->relid) != NULL;
}

static RangeTblEntry *
function_entry(const RangeTblEntry *sequence)
{
	RangeTblEntry *rte = makeNode(RangeTblEntry);
	RangeTblFunction *function = makeNode(RangeTblFunction);

	function->funcexpr =
		(Node *) call_for(sequence->relid, counterpart(F_NEXTVAL, "sequence_row"), RECORDOID, COERCE_EXPLICIT_CALL);
	function->funccolcount = list_length(sequence->eref->colnames);
	rte->rtekind = RTE_FUNCTION;
	rte->functions = list_make1(function);
	rte->alias = sequence->alias;
	rte->eref = sequence->eref;
	rte->inFromCl = sequence->inFromCl;
	return rte;
}

static Node *
redirect(Node *node, void *unused)
{
	ListCell *cell;

	if (node == NULL)
		return NULL;
	if (IsA(node, NextValueExpr))
		return identity_call((NextValueExpr *) node);
	if (IsA(node, Query))
	{
		Query *query = query_tree_mutator((Query *) node, redirect, NULL, 0);

		foreach (cell, query->rtable)
			if (reads_shared_sequence(lfirst(cell)))
				lfirst(cell) = function_entry(lfirst(cell));
		return (Node *) query;
	}

	node = expression_tree_mutator(node, redirect, NULL);
	if (IsA(node, FuncExpr) && is_redirected(((FuncExpr *) node)->funcid))
		((FuncExpr *) node)->funcid = counterpart(((FuncExpr *) node)->funcid, NULL);
	return node;
}

Node *
tippy_redirect(Node *node)
{
	return redirect(node, NULL);
}

static bool
uses_sequences(Node *node, void *unused)
{
	if (node == NULL)
		return false;
	if (IsA(node, NextValueExpr) || (IsA(node, FuncExpr) && is_redirected(((FuncExpr *) node)->funcid)))
		return true;
	if (IsA(node, RangeTblEntry))
		return ((RangeTblEntry *) node)->relkind == RELKIND_SEQUENCE;
	if (IsA(node, Query))
		return query_tree_walker((Query *) node, uses_sequences, NULL, QTW_EXAMINE_RTES_BEFORE);
	return expression_tree_walker(node, uses_sequences, NULL);
}

static bool
collect_sequences(Node *node, void *sequences)
{
	Oid sequence = InvalidOid;

	if (node == NULL)
		return false;
	if (IsA(node, NextValueExpr))
		sequence = ((NextValueExpr *) node)->seqid;
	else if (IsA(node, FuncExpr) && ((FuncExpr *) node)->funcid == F_NEXTVAL)
	{
		Const *argument = linitial(((FuncExpr *) node)->args);

		if (IsA(argument, Const) && !argument->constisnull)
			sequence = DatumGetObjectId(argument->constvalue);
	}
	if (OidIsValid(sequence) && SearchSysCacheExists1(SEQRELID, ObjectIdGetDatum(sequence)))
		*(List **) sequences = list_append_unique_oid(*(List **) sequences, sequence);
	return expression_tree_walker(node, collect_sequences, sequences);
}

List *
tippy_sequences_in(Node *expression)
{
	List *sequences = NIL;

	collect_sequences(expression, &sequences);
	return sequences;
}

typedef struct RawSearch
{
	bool redirect;
	bool found;
} RawSearch;

/* A name that is not qualified is taken for pg_catalog's, which comes first unless the search path says otherwise. */
static bool
search_raw(Node *node, void *arg)
{
	RawSearch *search = arg;
	FuncCall *call = (FuncCall *) node;

	if (node == NULL)
		return false;
	if (IsA(node, FuncCall) &&
		(list_length(call->funcname) == 1 || strcmp(strVal(linitial(call->funcname)), "pg_catalog") == 0))
	{
		for (size_t i = 0; i < lengthof(function_names); i++)
		{
			if (strcmp(strVal(llast(call->funcname)), function_names[i]) != 0)
				continue;
			search->found = true;
			if (search->redirect)
				call->funcname = list_make2(makeString("tippy"), llast(call->funcname));
		}
	}
	return raw_expression_tree_walker(node, search_raw, arg);
}

bool
tippy_raw_calls(Node *expression, bool redirect)
{
	RawSearch search = {redirect, false};

	search_raw(expression, &search);
	return search.found;
}

static PlannedStmt *
plan_statement(Query *query, const char *text, int options, ParamListInfo params)
{
	if (tippy_in_cluster() && uses_sequences((Node *) query, NULL))
		query = (Query *) tippy_redirect((Node *) query);
	return (next_planner ? next_planner : standard_planner)(query, text, options, params);
}

static bool
may_use_sequences(HeapTuple function)
{
	bool isnull;
	Datum body = SysCacheGetAttr(PROCOID, function, Anum_pg_proc_prosqlbody, &isnull);
	char *source;

	if (!isnull)
		return uses_sequences(stringToNode(TextDatumGetCString(body)), NULL);

	body = SysCacheGetAttr(PROCOID, function, Anum_pg_proc_prosrc, &isnull);
	source = TextDatumGetCString(body);
	source = asc_tolower(source, strlen(source));
	for (size_t i = 0; i < lengthof(function_names); i++)
		if (strstr(source, function_names[i]) != NULL)
			return true;
	return strstr(source, "last_value") != NULL;
}

/* The planner would inline an SQL function after we have looked, but it leaves those alone that need this hook. */
static bool
must_not_inline(Oid function)
{
	HeapTuple tuple;
	bool must_not;

	if (next_needs_fmgr_hook && next_needs_fmgr_hook(function))
		return true;
	if (function < FirstNormalObjectId ||
		!HeapTupleIsValid(tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum(function))))
		return false;
	must_not =
		((Form_pg_proc) GETSTRUCT(tuple))->prolang == SQLlanguageId && tippy_in_cluster() && may_use_sequences(tuple);
	ReleaseSysCache(tuple);
	return must_not;
}

void
tippy_redirect_init(void)
{
	next_planner = planner_hook;
	planner_hook = plan_statement;
	next_needs_fmgr_hook = needs_fmgr_hook;
	needs_fmgr_hook = must_not_inline;
}
