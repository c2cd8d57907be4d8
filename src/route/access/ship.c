/*
 * ship.c
 *	  Statements and expressions for other nodes.
 *
 * What is shipped must mean the same there.  The far node works under the
 * caller's settings, so built-in functions that depend on nothing else are
 * safe.  What depends on this session or this node, such as now() or a user's
 * own function, is evaluated here and sent as a parameter, if it needs no
 * column.  Anything not known to be safe stays here.
 *
 * PostgreSQL's own deparser writes the text, with every name qualified.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/transam.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/execnodes.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "rewrite/rowsecurity.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/rls.h"
#include "utils/ruleutils.h"
#include "utils/typcache.h"

#include "common/compat.h"
#include "common/wire.h"
#include "repl/shared.h"
#include "route/access/ship.h"

/* Built-in functions that are not immutable, yet do not care where they run. */
static const char *const portable_functions[] = {
	"anytextcat",
	"array_to_json",
	"array_to_string",
	"clock_timestamp",
	"concat",
	"concat_ws",
	"convert_from",
	"convert_to",
	"format",
	"gen_random_uuid",
	"json_build_array",
	"json_build_object",
	"jsonb_build_array",
	"jsonb_build_object",
	"pg_sleep",
	"phraseto_tsquery",
	"plainto_tsquery",
	"quote_literal",
	"quote_nullable",
	"random",
	"row_to_json",
	"textanycat",
	"to_char",
	"to_date",
	"to_json",
	"to_jsonb",
	"to_number",
	"to_timestamp",
	"to_tsquery",
	"to_tsvector",
	"ts_headline",
	"ts_match_tq",
	"ts_match_tt",
	"websearch_to_tsquery",
};

static bool
is_builtin(Oid object)
{
	return object < FirstGenbkiObjectId;
}

static bool
is_everywhere(Oid catalog, Oid object)
{
	return is_builtin(object) || OidIsValid(getExtensionOfObject(catalog, object));
}

/* Stable only for the time zone's sake; age(x) also reads the transaction's start. */
static bool
is_calendar_function(Oid function, const char *name)
{
	Oid *arguments;
	int count;

	(void) get_func_signature(function, &arguments, &count);
	if (func_volatile(function) != PROVOLATILE_STABLE || (count == 1 && strcmp(name, "age") == 0))
		return false;
	for (int i = 0; i < count; i++)
		if (arguments[i] == TIMESTAMPTZOID || arguments[i] == TIMESTAMPOID || arguments[i] == DATEOID ||
			arguments[i] == INTERVALOID)
			return true;
	return false;
}

bool
tippy_is_own_function(Oid function, const char *name)
{
	return strcmp(get_func_name(function), name) == 0 &&
		   get_func_namespace(function) == get_namespace_oid("tippy", true);
}

static bool
function_stays_here(Oid function, void *unused)
{
	char *name;

	if (!is_everywhere(ProcedureRelationId, function))
		return true;
	if (func_volatile(function) == PROVOLATILE_IMMUTABLE)
		return false;

	if (!is_builtin(function))
		return !tippy_is_own_function(function, "next_key") && !tippy_is_own_function(function, "origin");

	name = get_func_name(function);
	for (int i = 0; i < lengthof(portable_functions); i++)
		if (strcmp(name, portable_functions[i]) == 0)
			return false;
	return !is_calendar_function(function, name);
}

void
tippy_ship_learn_types(TippyShipping *shipping, Oid table)
{
	Relation rel = table_open(table, NoLock);

	shipping->types = list_append_unique_oid(shipping->types, rel->rd_rel->reltype);
	for (int i = 0; i < RelationGetNumberOfAttributes(rel); i++)
	{
		Oid type = TupleDescAttr(RelationGetDescr(rel), i)->atttypid;

		for (; !is_builtin(type); type = get_element_type(getBaseType(type)))
			shipping->types = list_append_unique_oid(list_append_unique_oid(shipping->types, type), getBaseType(type));
	}
	table_close(rel, NoLock);
}

static bool
type_ships(TippyShipping *shipping, Oid type)
{
	Oid element;

	/* Casts to and from the reg types go through OIDs, which differ by node. */
	if (is_builtin(type))
		return type == REGCONFIGOID || type == OIDOID || !tippy_wire_names_object(type);
	if (list_member_oid(shipping->types, type))
		return true;
	element = get_element_type(type);
	return OidIsValid(element) ? type_ships(shipping, element) : is_everywhere(TypeRelationId, type);
}

bool
tippy_ship_carries(Oid type)
{
	return get_typtype(type) != TYPTYPE_PSEUDO;
}

static bool
depends_on_row(Node *node, void *unused)
{
	if (node == NULL)
		return false;

	switch (nodeTag(node))
	{
		case T_Param:
			return ((Param *) node)->paramkind != PARAM_EXTERN && ((Param *) node)->paramkind != PARAM_EXEC;
		case T_Var:
		case T_PlaceHolderVar:
		case T_Aggref:
		case T_GroupingFunc:
		case T_WindowFunc:
		case T_SubLink:
		case T_SubPlan:
		case T_AlternativeSubPlan:
		case T_CaseTestExpr:
		case T_NamedArgExpr:
			return true;
		default:
			return expression_tree_walker(node, depends_on_row, NULL);
	}
}

/*
 * Is this to be evaluated here and sent as a parameter?  No more than needed
 * is, since a CASE may be guarding it against an error.
 */
static bool
becomes_parameter(TippyShipping *shipping, Node *node)
{
	bool outer_column = IsA(node, Var) && shipping->relid != 0 && ((Var *) node)->varno != shipping->relid;
	Oid type;

	if (IsA(node, FuncExpr))
	{
		Oid function = ((FuncExpr *) node)->funcid;

		if (!function_stays_here(function, NULL) || expression_returns_set(node) || contain_volatile_functions(node))
			return false;
	}
	else if (!outer_column && !IsA(node, Param) && !IsA(node, SQLValueFunction))
		return false;

	type = exprType(node);
	return (outer_column || !depends_on_row(node, NULL)) && tippy_ship_carries(type) && type_ships(shipping, type) &&
		   exprCollation(node) == get_typcollation(type);
}

/* Several assignments to parts of one column, merged, do not deparse. */
static bool
is_merged_assignment(Node *node)
{
	Node *base;

	if (IsA(node, FieldStore))
	{
		if (list_length(((FieldStore *) node)->newvals) > 1)
			return true;
		base = (Node *) ((FieldStore *) node)->arg;
	}
	else if (((SubscriptingRef *) node)->refassgnexpr)
		base = (Node *) ((SubscriptingRef *) node)->refexpr;
	else
		return false;
	return !IsA(base, Var) && !IsA(base, CaseTestExpr);
}

/* The planner turns COLLATE into a relabelling, which has no text. */
static bool
hides_collation(RelabelType *relabel)
{
	Oid inner = exprCollation((Node *) relabel->arg);

	return OidIsValid(relabel->resultcollid) &&
		   relabel->resultcollid != (OidIsValid(inner) ? inner : get_typcollation(relabel->resulttype));
}

static bool
has_foreign_operator(Node *node, void *unused)
{
	ListCell *cell;

	if (node == NULL)
		return false;
	if ((IsA(node, OpExpr) || IsA(node, DistinctExpr) || IsA(node, NullIfExpr)) && !is_builtin(((OpExpr *) node)->opno))
		return true;
	if (IsA(node, RowCompareExpr))
		foreach (cell, ((RowCompareExpr *) node)->opnos)
			if (!is_builtin(lfirst_oid(cell)))
				return true;
	return expression_tree_walker(node, has_foreign_operator, NULL);
}

/*
 * Some syntax has no place for an operator's schema.  The far node would look in
 * pg_catalog alone, and might find one that fits, as text's = fits citext.
 */
static bool
hides_operator(Node *node)
{
	switch (nodeTag(node))
	{
		case T_DistinctExpr:
		case T_NullIfExpr:
		case T_RowCompareExpr:
			return has_foreign_operator(node, NULL);
		case T_CaseExpr:
			return ((CaseExpr *) node)->arg != NULL && has_foreign_operator(node, NULL);
		case T_JoinExpr:
			return ((JoinExpr *) node)->usingClause != NIL && has_foreign_operator(((JoinExpr *) node)->quals, NULL);
		case T_SubLink:
			return has_foreign_operator(((SubLink *) node)->testexpr, NULL);
		default:
			return false;
	}
}

/* The functions that a shared table's definition calls are on every node. */
static bool
definition_call_differs(Oid function, void *unused)
{
	if (function == F_CURRENT_SETTING_TEXT || function == F_CURRENT_SETTING_TEXT_BOOL)
		return false;
	return func_volatile(function) != PROVOLATILE_IMMUTABLE && function_stays_here(function, NULL);
}

static bool
definition_differs(Node *node, void *unused)
{
	if (node == NULL)
		return false;
	if (IsA(node, SQLValueFunction))
		return ((SQLValueFunction *) node)->type != NAMEOID;
	return IsA(node, SubLink) || check_functions_in_node(node, definition_call_differs, NULL) ||
		   expression_tree_walker(node, definition_differs, NULL);
}

bool
tippy_ship_definition(Node *expression)
{
	return !definition_differs(expression, NULL);
}

static bool
domain_stays_here(Oid domain)
{
	DomainConstraintRef *constraints = palloc(sizeof(DomainConstraintRef));
	ListCell *cell;

	InitDomainConstraintRef(domain, constraints, CurrentMemoryContext, false);
	foreach (cell, constraints->constraints)
		if (!tippy_ship_definition((Node *) lfirst_node(DomainConstraintState, cell)->check_expr))
			return true;
	return false;
}

static bool
operation_stays_here(TippyShipping *shipping, Node *node)
{
	switch (nodeTag(node))
	{
		case T_Var:
		{
			Var *var = (Var *) node;

			return var->varattno == SelfItemPointerAttributeNumber || var->varattno == TableOidAttributeNumber ||
				   (shipping->relid != 0 && (var->varno != shipping->relid || var->varlevelsup != 0));
		}
		case T_Const:
			return exprType(node) == RECORDOID || exprType(node) == RECORDARRAYOID;
		case T_Param:
			return ((Param *) node)->paramkind != PARAM_SUBLINK;
		case T_OpExpr:
		case T_DistinctExpr:
		case T_NullIfExpr:
			if (!is_everywhere(OperatorRelationId, ((OpExpr *) node)->opno))
				return true;
			return check_functions_in_node(node, function_stays_here, NULL);
		case T_ScalarArrayOpExpr:
			if (!is_everywhere(OperatorRelationId, ((ScalarArrayOpExpr *) node)->opno))
				return true;
			return check_functions_in_node(node, function_stays_here, NULL);
		case T_FuncExpr:
		case T_RowCompareExpr:
		case T_Aggref:
		case T_WindowFunc:
			return check_functions_in_node(node, function_stays_here, NULL);
		case T_RelabelType:
			return (shipping->relid != 0 && hides_collation((RelabelType *) node)) ||
				   tippy_wire_names_object(exprType((Node *) ((RelabelType *) node)->arg));
		case T_CaseExpr:
			/* Once simplified, the comparisons of CASE x WHEN may have no text. */
			return shipping->relid != 0 && ((CaseExpr *) node)->arg != NULL;
		case T_CoerceToDomain:
			return domain_stays_here(exprType(node));
		case T_SubscriptingRef:
		case T_FieldStore:
			return is_merged_assignment(node);
		case T_SubLink:
			shipping->has_sublinks = true;
			return ((SubLink *) node)->subLinkType == MULTIEXPR_SUBLINK;
		case T_ArrayCoerceExpr:
		case T_ArrayExpr:
		case T_BooleanTest:
		case T_BoolExpr:
		case T_CaseTestExpr:
		case T_CoalesceExpr:
		case T_CoerceViaIO:
		case T_CollateExpr:
		case T_FieldSelect:
		case T_MinMaxExpr:
		case T_NamedArgExpr:
		case T_NullTest:
		case T_RowExpr:
			return false;
		default:
			return true;
	}
}

/* A column that USING merges into an expression can only be written unqualified. */
static bool
has_bare_column(RangeTblEntry *join)
{
	for (int i = 0; join->alias == NULL && i < join->joinmergedcols; i++)
		if (!IsA(list_nth(join->joinaliasvars, i), Var))
			return true;
	return false;
}

bool
tippy_ship_policies(Oid table, Oid role)
{
	Relation rel;
	bool ship = true;
	ListCell *cell;

	if (check_enable_rls(table, role, true) != RLS_ENABLED)
		return true;

	rel = table_open(table, NoLock);
	foreach (cell, rel->rd_rsdesc ? rel->rd_rsdesc->policies : NIL)
	{
		RowSecurityPolicy *policy = lfirst(cell);

		ship &= tippy_ship_definition((Node *) policy->qual) && tippy_ship_definition((Node *) policy->with_check_qual);
	}
	table_close(rel, NoLock);
	return ship;
}

/* The statement has been rewritten, and would be again. */
static bool
has_rules(Oid table)
{
	Relation rel = table_open(table, NoLock);
	bool rules = rel->rd_rules != NULL;

	table_close(rel, NoLock);
	return rules;
}

static bool
table_stays_here(TippyShipping *shipping, Query *query, RangeTblEntry *rte)
{
	/* The far node applies row security itself. */
	rte->securityQuals = NIL;

	/* The text would not say that a view's owner vouches for the access. */
	if (rte->rtekind == RTE_SUBQUERY)
		return rte->security_barrier || OidIsValid(rte->relid);
	if (rte->rtekind == RTE_JOIN)
		return has_bare_column(rte);
	if (rte->rtekind == RTE_TABLEFUNC || rte->rtekind == RTE_NAMEDTUPLESTORE)
		return true;
	if (rte->rtekind != RTE_RELATION || rte->relkind == RELKIND_COMPOSITE_TYPE) /* the latter is EXCLUDED */
		return false;
	if (rte->tablesample || OidIsValid(tippy_rte_check_as(query, rte)) || !tippy_is_shared_relid(rte->relid) ||
		!tippy_ship_policies(rte->relid, InvalidOid) || (query->commandType != CMD_SELECT && has_rules(rte->relid)))
		return true;

	tippy_ship_learn_types(shipping, rte->relid);
	return false;
}

/* Removes row security from the queries that it passes. */
static bool
stays_here(Node *node, TippyShipping *shipping)
{
	if (node == NULL)
		return false;
	if (becomes_parameter(shipping, node))
	{
		shipping->met_parameter = true;
		return false;
	}
	if (hides_operator(node))
		return true;

	switch (nodeTag(node))
	{
		case T_Query:
		{
			Query *query = (Query *) node;
			ListCell *cell;

			if (query->hasModifyingCTE || query->commandType == CMD_MERGE)
				return true;
			query->withCheckOptions = NIL;
			foreach (cell, query->rtable)
				if (table_stays_here(shipping, query, lfirst(cell)))
					return true;
			return query_tree_walker(query, stays_here, shipping, 0);
		}
		case T_List:
		case T_CommonTableExpr:
		case T_FromExpr:
		case T_InferenceElem:
		case T_JoinExpr:
		case T_OnConflictExpr:
		case T_RangeTblFunction:
		case T_RangeTblRef:
		case T_SetOperationStmt:
		case T_TargetEntry:
			break;
		default:
			if (operation_stays_here(shipping, node) || !type_ships(shipping, exprType(node)))
				return true;
	}
	return expression_tree_walker(node, stays_here, shipping);
}

/* Equal expressions get one number, or GROUP BY would no longer match them. */
Expr *
tippy_ship_parameter(TippyShipping *shipping, Expr *expression)
{
	Node *value = (Node *) expression;
	Param *param = makeNode(Param);
	int position = 0;

	while (position < list_length(shipping->params) && !equal(list_nth(shipping->params, position), value))
		position++;
	if (position == list_length(shipping->params))
	{
		value = copyObject(value);
		fix_opfuncids(value);
		shipping->params = lappend(shipping->params, value);
	}

	param->paramkind = PARAM_EXTERN;
	param->paramid = position + 1;
	param->paramtype = exprType(value);
	param->paramtypmod = -1;
	param->paramcollid = exprCollation(value);
	param->location = -1;
	return (Expr *) param;
}

static Node *
parameterize(Node *node, TippyShipping *shipping)
{
	if (node == NULL)
		return NULL;
	if (becomes_parameter(shipping, node))
		return (Node *) tippy_ship_parameter(shipping, (Expr *) node);
	if (IsA(node, Query))
		return (Node *) query_tree_mutator((Query *) node, parameterize, shipping, 0);
	if (IsA(node, Var) && shipping->relid != 0)
	{
		Var *var = (Var *) node;

		return (Node *) makeVar(1, var->varattno, var->vartype, var->vartypmod, var->varcollid, 0);
	}
	return expression_tree_mutator(node, parameterize, shipping);
}

Expr *
tippy_ship_expression(TippyShipping *shipping, Expr *expression)
{
	if (stays_here((Node *) expression, shipping))
		return NULL;
	return (Expr *) parameterize((Node *) expression, shipping);
}

Query *
tippy_ship_query(TippyShipping *shipping, Query *query)
{
	query = copyObject(query);
	if (stays_here((Node *) query, shipping))
		return NULL;
	return shipping->met_parameter ? (Query *) parameterize((Node *) query, shipping) : query;
}

static bool
is_users_volatile(Oid function, void *unused)
{
	return !is_builtin(function) && func_volatile(function) == PROVOLATILE_VOLATILE &&
		   !tippy_is_own_function(function, "next_key");
}

static bool
calls_users_volatile(Node *node, void *unused)
{
	if (node == NULL)
		return false;
	if (IsA(node, Query))
		return query_tree_walker((Query *) node, calls_users_volatile, NULL, 0);
	return check_functions_in_node(node, is_users_volatile, NULL) ||
		   expression_tree_walker(node, calls_users_volatile, NULL);
}

bool
tippy_ship_may_look_back(Query *query)
{
	return calls_users_volatile((Node *) query, NULL);
}

RangeTblEntry *
tippy_ship_empty_entry(void)
{
	RangeTblEntry *empty = makeNode(RangeTblEntry);

	empty->rtekind = RTE_RESULT;
	empty->eref = makeAlias("*RESULT*", NIL);
	return empty;
}

char *
tippy_ship_text(const Query *query)
{
	Query *copy = copyObjectImpl(query);
	int level = tippy_wire_begin_text();
	char *text;

	/*
	 * With a lone table, the deparser leaves columns unqualified, and in ORDER BY
	 * such a name means the result column that happens to share it.
	 */
	copy->rtable = lappend(copy->rtable, tippy_ship_empty_entry());
	text = pg_get_querydef(copy, false);
	tippy_wire_end_text(level);
	return text;
}
