/*
 * limits.c
 *	  What a view's query may not contain.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/transam.h"
#include "catalog/pg_class.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "commands/defrem.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "parser/parse_coerce.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/regproc.h"
#include "utils/syscache.h"

#include "cluster/cluster.h"
#include "repl/shared.h"
#include "view/definition.h"

#define READ_HINT "Leave it out of the view, and apply it when you read the view."
#define IMMUTABLE_HINT "A view can call only IMMUTABLE functions, since it evaluates a row again to remove it."

void
tippy_view_refuse(const char *construct, const char *hint)
{
	ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("cannot maintain a view that uses %s", construct),
					errhint("%s", hint)));
}

void
tippy_view_check_clauses(const Query *query)
{
	static const char *const set_operations[] = {
		[SETOP_UNION] = "UNION", [SETOP_INTERSECT] = "INTERSECT", [SETOP_EXCEPT] = "EXCEPT"};

	if (query->cteList != NIL)
		tippy_view_refuse(query->hasRecursive ? "WITH RECURSIVE" : "WITH", "Name the tables in FROM.");
	if (query->setOperations != NULL)
		tippy_view_refuse(set_operations[castNode(SetOperationStmt, query->setOperations)->op],
						  "Make a view of each part, and combine them when you read them.");
	if (query->hasSubLinks)
		tippy_view_refuse("a subquery", "Use an inner join.");
	if (query->hasWindowFuncs)
		tippy_view_refuse("a window function", READ_HINT);
	if (query->distinctClause != NIL)
		tippy_view_refuse(query->hasDistinctOn ? "DISTINCT ON" : "DISTINCT", "Use GROUP BY.");
	if (query->limitCount != NULL || query->limitOffset != NULL)
		tippy_view_refuse(query->limitCount == NULL ? "OFFSET" :
						  query->sortClause == NIL	? "LIMIT" :
													  "ORDER BY with LIMIT",
						  READ_HINT);
	if (query->sortClause != NIL)
		tippy_view_refuse("ORDER BY", READ_HINT);
	if (query->groupingSets != NIL)
		tippy_view_refuse("GROUPING SETS, ROLLUP or CUBE", "Make a view for each grouping.");
	if (query->rowMarks != NIL)
		tippy_view_refuse("FOR UPDATE or FOR SHARE", "Leave it out.");
}

static bool
refuse_if_mutable(Oid function, void *context)
{
	char volatility = func_volatile(function);

	if (volatility != PROVOLATILE_IMMUTABLE)
		tippy_view_refuse(psprintf("the %s function %s", volatility == PROVOLATILE_STABLE ? "stable" : "volatile",
								   format_procedure(function)),
						  IMMUTABLE_HINT);
	return false;
}

static bool
is_own_function(Oid function, void *context)
{
	return function >= FirstNormalObjectId;
}

/* Your own functions are taken at their word, whatever inlining would make of them. */
static bool
check_own_function(Oid function, void *context)
{
	return is_own_function(function, NULL) && refuse_if_mutable(function, NULL);
}

static bool
casts_anything_to_text(Oid function, void *context)
{
	return function == F_TEXTANYCAT || function == F_ANYTEXTCAT || function == F_QUOTE_LITERAL_ANYELEMENT ||
		   function == F_QUOTE_NULLABLE_ANYELEMENT;
}

/* Such a cast shows only once the planner is inlining it, and no dependency records it. */
static void
check_casts_to_text(List *arguments)
{
	ListCell *cell;

	foreach (cell, arguments)
	{
		Oid type = exprType(lfirst(cell));
		Oid function;

		if (find_coercion_pathway(TEXTOID, type, COERCION_EXPLICIT, &function) == COERCION_PATH_FUNC &&
			is_own_function(function, NULL))
			tippy_view_refuse(psprintf("an unwritten cast of %s to text", format_type_be(type)),
							  "Write the cast, with ::text.");
	}
}

static bool
check_as_written(Node *node, void *context)
{
	if (node == NULL)
		return false;
	if (IsA(node, Var) && ((Var *) node)->varattno <= 0)
		tippy_view_refuse(((Var *) node)->varattno == 0 ? "a whole-row reference" : "a system column",
						  "Name ordinary columns.");
	if (IsA(node, GroupingFunc))
		tippy_view_refuse("GROUPING", "Leave it out.");
	(void) check_functions_in_node(node, check_own_function, NULL);
	if (check_functions_in_node(node, casts_anything_to_text, NULL) && (IsA(node, FuncExpr) || IsA(node, OpExpr)))
		check_casts_to_text(IsA(node, FuncExpr) ? ((FuncExpr *) node)->args : ((OpExpr *) node)->args);
	return expression_tree_walker(node, check_as_written, NULL);
}

/* These are stable only because the input function of a column's type may be. */
static bool
expands_record(const RangeTblFunction *function)
{
	FuncExpr *call = (FuncExpr *) function->funcexpr;

	return IsA(call, FuncExpr) && (call->funcid == F_JSONB_TO_RECORD || call->funcid == F_JSONB_TO_RECORDSET ||
								   call->funcid == F_JSON_TO_RECORD || call->funcid == F_JSON_TO_RECORDSET);
}

static bool
check_as_planned(Node *node, void *context)
{
	if (node == NULL)
		return false;
	if (IsA(node, RangeTblFunction) && expands_record((RangeTblFunction *) node))
	{
		RangeTblFunction *function = (RangeTblFunction *) node;
		ListCell *cell;

		foreach (cell, function->funccoltypes)
		{
			Oid element = get_element_type(lfirst_oid(cell));
			Oid input;
			Oid parameter;

			getTypeInputInfo(OidIsValid(element) ? element : lfirst_oid(cell), &input, &parameter);
			(void) refuse_if_mutable(input, NULL);
		}
		return check_as_planned((Node *) ((FuncExpr *) function->funcexpr)->args, context);
	}

	(void) check_functions_in_node(node, refuse_if_mutable, NULL);
	(void) expression_tree_walker(node, check_as_planned, context);
	if (!IsA(node, List) && contain_mutable_functions(node))
		tippy_view_refuse("a value that changes by itself, such as CURRENT_DATE, CURRENT_TIMESTAMP or CURRENT_USER",
						  IMMUTABLE_HINT);
	return false;
}

/* What a call or a cast passes to a user's code, defaults included.  Returns false for any other node. */
static bool
runs_own_code(Node *node, List **arguments)
{
	if (!IsA(node, CoerceToDomain) && !check_functions_in_node(node, is_own_function, NULL))
		return false;
	if (IsA(node, CoerceToDomain))
		*arguments = list_make1(((CoerceToDomain *) node)->arg);
	else if (IsA(node, OpExpr) || IsA(node, DistinctExpr) || IsA(node, NullIfExpr))
		*arguments = ((OpExpr *) node)->args;
	else if (IsA(node, ScalarArrayOpExpr))
		*arguments = ((ScalarArrayOpExpr *) node)->args;
	else if (IsA(node, FuncExpr))
		*arguments = tippy_view_call_arguments((FuncExpr *) node);
	else
		return false;
	return true;
}

/*
 * Some of PostgreSQL's functions, such as text || integer, show themselves immutable
 * only when the planner inlines them.  It would also evaluate what it can, in a restore
 * or under another user's lock.  So it gets parameters in place of constants and of
 * users' code.  A jsonpath stays, since its text decides whether it is immutable.
 */
static Node *
hide_from_planner(Node *node, void *context)
{
	List *arguments = NIL;
	Param *unknown;

	if (node == NULL)
		return NULL;
	if (!(IsA(node, Const) && exprType(node) != JSONPATHOID) && !runs_own_code(node, &arguments))
		return expression_tree_mutator(node, hide_from_planner, NULL);

	tippy_view_check_expressions(arguments);
	unknown = makeNode(Param);
	unknown->paramkind = PARAM_EXTERN;
	unknown->paramid = 1;
	unknown->paramtype = exprType(node);
	unknown->paramtypmod = exprTypmod(node);
	unknown->paramcollid = exprCollation(node);
	return (Node *) unknown;
}

void
tippy_view_check_expressions(List *expressions)
{
	(void) check_as_written((Node *) expressions, NULL);
	(void) check_as_planned((Node *) expression_planner((Expr *) hide_from_planner((Node *) expressions, NULL)), NULL);
}

/* A virtual column has no value in the stored row. */
static void
check_columns_stored(const TippyInput *input, Oid table)
{
	ListCell *cell;

	foreach (cell, input->attnums)
	{
		const char *name = get_attname(input->relid, (AttrNumber) lfirst_int(cell), false);
		char generated = get_attgenerated(table, get_attnum(table, name));

		if (generated != '\0' && generated != ATTRIBUTE_GENERATED_STORED)
			tippy_view_refuse(psprintf("the virtual generated column \"%s\"", name),
							  "Use the column's expression, or make the column STORED.");
	}
}

List *
tippy_input_tables(const TippyInput *input)
{
	List *family = input->inherits ? find_all_inheritors(input->relid, NoLock, NULL) : list_make1_oid(input->relid);
	List *tables = NIL;
	ListCell *cell;

	foreach (cell, family)
	{
		HeapTuple tuple = SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(lfirst_oid(cell)));
		Form_pg_class table = HeapTupleIsValid(tuple) ? (Form_pg_class) GETSTRUCT(tuple) : NULL;

		if (table == NULL || table->relkind == RELKIND_PARTITIONED_TABLE)
			continue;
		if (table->relkind == RELKIND_VIEW || table->relkind == RELKIND_MATVIEW)
			tippy_view_refuse(psprintf("another view, \"%s\"", NameStr(table->relname)), "Name its tables.");
		if (table->relkind != RELKIND_RELATION || table->relam != get_am_oid("tippy", false))
			tippy_view_refuse(psprintf("\"%s\", which is not a tippy table", NameStr(table->relname)),
							  "A view reads only tables that are USING tippy, and not heap or foreign tables.");
		if (table->relpersistence != RELPERSISTENCE_PERMANENT)
			tippy_view_refuse(psprintf("the %s table \"%s\"",
									   table->relpersistence == RELPERSISTENCE_TEMP ? "temporary" : "unlogged",
									   NameStr(table->relname)),
							  "A view reads only permanent, logged tables.");
		check_columns_stored(input, table->oid);
		tables = lappend_oid(tables, table->oid);
	}
	return tables;
}

void
tippy_view_check_shared(Oid view)
{
	if (tippy_in_cluster() && !tippy_relation_is_shared(view))
		tippy_view_refuse("an object that only this node has, such as an operator or a base type",
						  "Put that object in an extension, and create that on every node.");
}
