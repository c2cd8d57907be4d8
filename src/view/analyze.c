/*
 * analyze.c
 *	  Take a view's query apart.
 *
 * The stages keep the numbering of the query's range table, so that only the
 * numbers of the inputs' columns change.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_aggregate.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_type.h"
#include "common/hashfn.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "parser/parsetree.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "common/compat.h"
#include "view/catalog.h"
#include "view/definition.h"

#define NO_INPUT (-1)

/* Each takes three columns of a stored tuple. */
#define MAX_GROUP_COLUMNS 500

typedef struct Analysis
{
	TippyDefinition *definition;
	Query *query;
	List *from;		  /* the range table indexes of the tables and functions, in order */
	List *conditions; /* of WHERE and of all joins */
	int *input_of;	  /* by range table index: the one input that an entry rests on */
	List *keys[TIPPY_MAX_INPUTS];
} Analysis;

/* All that the process has cached. */
static List *definitions;

static void
add_input(Analysis *analysis, Index rtindex, const RangeTblEntry *entry)
{
	TippyDefinition *definition = analysis->definition;
	TippyInput *input = &definition->inputs[definition->ninputs];

	if (entry->tablesample != NULL)
		tippy_view_refuse("TABLESAMPLE", "Filter by a hash of a column.");
	if (definition->ninputs == TIPPY_MAX_INPUTS)
		tippy_view_refuse(psprintf("more than %d tables", TIPPY_MAX_INPUTS), "Join the others when you read the view.");
	input->relid = entry->relid;
	input->inherits = entry->inh;
	input->rtindex = rtindex;
	analysis->input_of[rtindex] = definition->ninputs++;
}

static void
add_from_item(Analysis *analysis, Node *item)
{
	if (IsA(item, JoinExpr))
	{
		JoinExpr *join = (JoinExpr *) item;

		if (join->jointype != JOIN_INNER)
			tippy_view_refuse(join->jointype == JOIN_LEFT  ? "an outer join (LEFT JOIN)" :
							  join->jointype == JOIN_RIGHT ? "an outer join (RIGHT JOIN)" :
															 "an outer join (FULL JOIN)",
							  "Use an inner join, or do the outer join when you read the view.");
		add_from_item(analysis, join->larg);
		add_from_item(analysis, join->rarg);
		if (join->quals != NULL)
			analysis->conditions = lappend(analysis->conditions, join->quals);
	}
	else
	{
		int rtindex = castNode(RangeTblRef, item)->rtindex;
		RangeTblEntry *entry = rt_fetch(rtindex, analysis->query->rtable);

		analysis->from = lappend_int(analysis->from, rtindex);
		analysis->input_of[rtindex] = NO_INPUT;
		if (entry->rtekind == RTE_RELATION)
			add_input(analysis, rtindex, entry);
		else if (entry->rtekind != RTE_FUNCTION)
			tippy_view_refuse(entry->rtekind == RTE_TABLEFUNC ? "XMLTABLE or JSON_TABLE" :
																"a subquery or VALUES in FROM",
							  "FROM can have tippy tables, and functions such as unnest and jsonb_each.");
	}
}

/* A copy of expressions that refers only to tables and functions, and has no AND at its top. */
static List *
flatten(const Analysis *analysis, List *expressions, bool are_conditions)
{
	List *pending = copyObject((List *) tippy_flatten_aliases(analysis->query, (Node *) expressions));
	List *flat = NIL;

	while (pending != NIL)
	{
		Node *node = linitial(pending);

		pending = list_delete_first(pending);
		if (are_conditions && is_andclause(node))
			pending = list_concat_copy(((BoolExpr *) node)->args, pending);
		else
			flat = lappend(flat, node);
	}
	return flat;
}

static List *
variables(Node *node)
{
	return pull_var_clause(node, PVC_RECURSE_AGGREGATES);
}

/* The input on which alone an expression rests, or NO_INPUT. */
static int
sole_input(const Analysis *analysis, Node *node)
{
	List *vars = variables(node);
	int number = vars != NIL ? analysis->input_of[linitial_node(Var, vars)->varno] : NO_INPUT;
	ListCell *cell;

	foreach (cell, vars)
		if (analysis->input_of[lfirst_node(Var, cell)->varno] != number)
			return NO_INPUT;
	return number;
}

static bool
reads_function(const Analysis *analysis, Node *node)
{
	ListCell *cell;

	foreach (cell, variables(node))
		if (rt_fetch(lfirst_node(Var, cell)->varno, analysis->query->rtable)->rtekind == RTE_FUNCTION)
			return true;
	return false;
}

/* Give an input the columns that "vars" use of it, and have those refer to them. */
static void
choose_columns(TippyInput *input, List *vars)
{
	static const Oid tag_types[TIPPY_TAGS] = {UUIDOID, INT8OID, INT4OID, INT8OID};
	Bitmapset *used = NULL;
	int count;
	ListCell *cell;

	foreach (cell, vars)
		if ((Index) lfirst_node(Var, cell)->varno == input->rtindex)
			used = bms_add_member(used, lfirst_node(Var, cell)->varattno);
	count = bms_num_members(used);
	input->stored = CreateTemplateTupleDesc(count);
	input->tagged = CreateTemplateTupleDesc(count + TIPPY_TAGS);

	for (int attnum = bms_next_member(used, -1); attnum >= 0; attnum = bms_next_member(used, attnum))
	{
		AttrNumber number = (AttrNumber) (list_length(input->attnums) + 1);
		Oid type;
		int32 typmod;
		Oid collation;

		input->attnums = lappend_int(input->attnums, attnum);
		get_atttypetypmodcoll(input->relid, (AttrNumber) attnum, &type, &typmod, &collation);
		TupleDescInitEntry(input->stored, number, "column", type, typmod, 0);
		TupleDescInitEntryCollation(input->stored, number, collation);
		TupleDescCopyEntry(input->tagged, number, input->stored, number);
	}
	for (int tag = 0; tag < TIPPY_TAGS; tag++)
		TupleDescInitEntry(input->tagged, (AttrNumber) (count + tag + 1), "tag", tag_types[tag], -1, 0);

	foreach (cell, vars)
	{
		Var *var = lfirst(cell);

		if ((Index) var->varno == input->rtindex)
			var->varattno = (AttrNumber) (bms_member_index(used, var->varattno) + 1);
	}
}

static void
add_key(Analysis *analysis, int number, int partner, Node *key, Oid hash, Oid collation)
{
	TippyInput *input = &analysis->definition->inputs[number];

	analysis->keys[number] = lappend(analysis->keys[number], makeFuncExpr(hash, INT4OID, list_make1(key), InvalidOid,
																		  collation, COERCE_EXPLICIT_CALL));
	input->partners = lappend_int(input->partners, partner);
	input->expands |= reads_function(analysis, key);
}

/* If a condition equates expressions of two inputs, each is going to be found by a hash of its side. */
static void
consider_join(Analysis *analysis, Node *condition)
{
	OpExpr *equality = (OpExpr *) condition;
	RegProcedure left_hash;
	RegProcedure right_hash;
	int left;
	int right;

	if (!IsA(condition, OpExpr) || list_length(equality->args) != 2)
		return;
	left = sole_input(analysis, linitial(equality->args));
	right = sole_input(analysis, lsecond(equality->args));
	if (left == NO_INPUT || right == NO_INPUT || left == right || !op_strict(equality->opno) ||
		!op_hashjoinable(equality->opno, exprType(linitial(equality->args))) ||
		!get_op_hash_functions(equality->opno, &left_hash, &right_hash))
		return;
	add_key(analysis, left, right, linitial(equality->args), left_hash, equality->inputcollid);
	add_key(analysis, right, left, lsecond(equality->args), right_hash, equality->inputcollid);
}

static void
check_connected(const TippyDefinition *definition)
{
	List *reached = list_make1_int(0);

	for (int i = 0; i < list_length(reached); i++)
		reached = list_concat_unique_int(reached, definition->inputs[list_nth_int(reached, i)].partners);
	for (int i = 0; i < definition->ninputs; i++)
		if (!list_member_int(reached, i))
			tippy_view_refuse(
				psprintf("a CROSS JOIN, or a join of \"%s\" that is not an equi-join by an operator that can hash",
						 get_rel_name(definition->inputs[i].relid)),
				"Join each table by an equality.  If its sides differ in type, cast one.");
}

static Query *
make_stage(const Analysis *analysis, List *from, List *conditions, List *columns)
{
	Query *query = makeNode(Query);
	List *items = NIL;
	ListCell *cell;

	foreach (cell, analysis->query->rtable)
	{
		int rtindex = foreach_current_index(cell) + 1;
		RangeTblEntry *entry = lfirst(cell);

		if (!list_member_int(from, rtindex))
		{
			entry = makeNode(RangeTblEntry);
			entry->rtekind = RTE_RESULT;
			entry->eref = makeAlias("unused", NIL);
		}
		else if (entry->rtekind == RTE_RELATION)
			entry = tippy_stage_input(analysis->definition, analysis->input_of[rtindex]);
		query->rtable = lappend(query->rtable, entry);
	}
	foreach (cell, from)
	{
		RangeTblRef *item = makeNode(RangeTblRef);

		item->rtindex = lfirst_int(cell);
		items = lappend(items, item);
	}
	foreach (cell, columns)
		query->targetList =
			lappend(query->targetList,
					makeTargetEntry(lfirst(cell), (AttrNumber) (foreach_current_index(cell) + 1), NULL, false));

	query->commandType = CMD_SELECT;
	query->canSetTag = true;
	query->hasTargetSRFs = expression_returns_set((Node *) columns);
	query->jointree = makeFromExpr(items, (Node *) make_ands_explicit(conditions));
	return query;
}

static void
make_filter(const Analysis *analysis, int number)
{
	TippyInput *input = &analysis->definition->inputs[number];
	List *from = NIL;
	List *conditions = NIL;
	List *columns = NIL;
	ListCell *cell;

	foreach (cell, analysis->from)
		if (analysis->input_of[lfirst_int(cell)] == number &&
			(input->expands || (Index) lfirst_int(cell) == input->rtindex))
			from = lappend_int(from, lfirst_int(cell));
	foreach (cell, analysis->conditions)
		if (sole_input(analysis, lfirst(cell)) == number && (input->expands || !reads_function(analysis, lfirst(cell))))
			conditions = lappend(conditions, lfirst(cell));
	for (int i = 0; i < input->tagged->natts; i++)
	{
		Form_pg_attribute column = TupleDescAttr(input->tagged, i);

		columns = lappend(columns, makeVar((int) input->rtindex, column->attnum, column->atttypid, column->atttypmod,
										   column->attcollation, 0));
	}
	input->filter.query = make_stage(analysis, from, conditions, list_concat(columns, analysis->keys[number]));
}

static TippyGroupColumn *
add_group_column(TippyDefinition *definition, TippyReduction reduction, Node *expression)
{
	TippyGroupColumn *column = palloc0(sizeof(TippyGroupColumn));

	if (list_length(definition->group_columns) == MAX_GROUP_COLUMNS)
		tippy_view_refuse(psprintf("more than %d group keys and aggregates", MAX_GROUP_COLUMNS), "Make several views.");
	column->reduction = reduction;
	column->expression = (Expr *) expression;
	column->collation = exprCollation(expression);
	definition->group_columns = lappend(definition->group_columns, column);
	return column;
}

static void
add_aggregate(TippyDefinition *definition, Aggref *call)
{
	const char *name = get_func_name(call->aggfnoid);
	bool built_in = get_func_namespace(call->aggfnoid) == PG_CATALOG_NAMESPACE;

	if (call->aggdistinct != NIL)
		tippy_view_refuse(psprintf("the aggregate %s with DISTINCT", name),
						  "Group by its argument too, and aggregate that when you read the view.");

	if (built_in && strcmp(name, "count") == 0)
		(void) add_group_column(definition, TIPPY_GROUP_COUNT, (Node *) call);
	else if (built_in && strcmp(name, "sum") == 0)
		(void) add_group_column(definition, TIPPY_GROUP_SUM, (Node *) call);
	else if (built_in && strcmp(name, "avg") == 0)
		(void) add_group_column(definition, TIPPY_GROUP_AVERAGE, (Node *) call);
	else if (built_in && (strcmp(name, "min") == 0 || strcmp(name, "max") == 0))
	{
		TippyGroupColumn *column = add_group_column(definition, TIPPY_GROUP_EXTREME, (Node *) call);

		column->opno = GetSysCacheOid1(AGGFNOID, Anum_pg_aggregate_aggsortop, ObjectIdGetDatum(call->aggfnoid));
		column->collation = call->inputcollid;
	}
	else
		tippy_view_refuse(psprintf("the aggregate %s", name),
						  "A view can have PostgreSQL's own count, sum, avg, min and max, and not an extension's.");

	if (call->aggorder != NIL)
		tippy_view_refuse(psprintf("the aggregate %s with ORDER BY", name), "Leave out the order.");
}

/* Rewrite an expression to read the columns of a group, adding those that it needs. */
static Node *
over_group(Node *node, void *context)
{
	TippyDefinition *definition = context;
	int number = 0;

	if (node == NULL)
		return NULL;
	while (number < list_length(definition->group_columns) &&
		   !equal(((TippyGroupColumn *) list_nth(definition->group_columns, number))->expression, node))
		number++;

	if (number == list_length(definition->group_columns))
	{
		if (IsA(node, Aggref))
			add_aggregate(definition, (Aggref *) node);
		else if (IsA(node, Var))
			(void) add_group_column(definition, TIPPY_GROUP_DEPENDENT, node);
		else
			return expression_tree_mutator(node, over_group, context);
	}
	return (Node *) makeVar(1, (AttrNumber) (number + 1), exprType(node), exprTypmod(node), exprCollation(node), 0);
}

/* What each row contributes to an aggregate; null for nothing. */
static Expr *
contribution(const Aggref *call)
{
	Expr *value = call->aggstar ? (Expr *) makeBoolConst(true, false) : linitial_node(TargetEntry, call->args)->expr;
	CaseWhen *when;
	CaseExpr *choice;

	if (call->aggfilter == NULL)
		return value;
	when = makeNode(CaseWhen);
	when->expr = call->aggfilter;
	when->result = value;
	choice = makeNode(CaseExpr);
	choice->casetype = exprType((Node *) value);
	choice->casecollid = exprCollation((Node *) value);
	choice->args = list_make1(when);
	choice->defresult = (Expr *) makeNullConst(choice->casetype, -1, choice->casecollid);
	return (Expr *) choice;
}

/* Returns the columns of the main stage. */
static List *
split_at_grouping(const Analysis *analysis, List *outputs, List *having)
{
	TippyDefinition *definition = analysis->definition;
	List *columns = NIL;
	ListCell *cell;

	foreach (cell, analysis->query->groupClause)
	{
		SortGroupClause *clause = lfirst(cell);
		Node *key = get_sortgroupclause_expr(clause, analysis->query->targetList);

		if (!clause->hashable)
			tippy_view_refuse(psprintf("GROUP BY on type %s, which cannot be hashed", format_type_be(exprType(key))),
							  "Cast it to another type.");
		add_group_column(definition, TIPPY_GROUP_KEY, key)->opno = clause->eqop;
	}
	definition->single_group = analysis->query->groupClause == NIL;
	definition->outputs = (List *) expression_tree_mutator((Node *) outputs, over_group, definition);
	definition->having = (Expr *) over_group((Node *) make_ands_explicit(having), definition);
	if (expression_returns_set((Node *) definition->outputs))
		tippy_view_refuse("a set-returning function over groups", "Move the function to FROM.");

	foreach (cell, definition->group_columns)
	{
		Expr *expression = ((TippyGroupColumn *) lfirst(cell))->expression;

		columns = lappend(columns, IsA(expression, Aggref) ? contribution((Aggref *) expression) : expression);
	}
	return columns;
}

TippyDefinition *
tippy_view_analyze(const Query *original)
{
	TippyDefinition *definition = palloc0(sizeof(TippyDefinition));
	Query *query = copyObject(unconstify(Query *, original));
	Analysis analysis = {definition, query};
	List *having = NIL;
	List *columns = NIL;
	List *everything;
	List *vars;
	ListCell *cell;

	tippy_view_check_clauses(query);
	analysis.input_of = palloc((list_length(query->rtable) + 1) * sizeof(int));
	foreach (cell, query->jointree->fromlist)
		add_from_item(&analysis, lfirst(cell));
	if (definition->ninputs == 0)
		tippy_view_refuse("no table", "Name a tippy table in FROM.");

	if (query->jointree->quals != NULL)
		analysis.conditions = lappend(analysis.conditions, query->jointree->quals);
	analysis.conditions = flatten(&analysis, analysis.conditions, true);
	query->targetList = flatten(&analysis, query->targetList, false);
	if (query->havingQual != NULL)
		having = flatten(&analysis, list_make1(query->havingQual), true);

	/* As in PostgreSQL's plan, a condition on the keys alone keeps rows from being aggregated at all. */
	foreach (cell, query->groupClause != NIL ? list_copy(having) : NIL)
		if (!contain_agg_clause(lfirst(cell)))
		{
			analysis.conditions = lappend(analysis.conditions, lfirst(cell));
			having = list_delete_ptr(having, lfirst(cell));
		}
	everything = list_concat(list_concat_copy(analysis.conditions, query->targetList), having);
	foreach (cell, analysis.from)
	{
		RangeTblEntry *entry = rt_fetch(lfirst_int(cell), query->rtable);

		if (entry->rtekind != RTE_FUNCTION)
			continue;
		entry->functions = flatten(&analysis, entry->functions, false);
		analysis.input_of[lfirst_int(cell)] = sole_input(&analysis, (Node *) entry->functions);
		everything = list_concat(everything, entry->functions);
	}
	tippy_view_check_expressions(everything);
	tippy_view_note_uses(definition, everything);

	vars = variables((Node *) everything);
	for (int i = 0; i < definition->ninputs; i++)
	{
		choose_columns(&definition->inputs[i], vars);
		(void) tippy_input_tables(&definition->inputs[i]);
	}
	foreach (cell, analysis.conditions)
		consider_join(&analysis, lfirst(cell));
	check_connected(definition);
	for (int i = 0; i < definition->ninputs; i++)
		make_filter(&analysis, i);

	foreach (cell, query->targetList)
		if (!lfirst_node(TargetEntry, cell)->resjunk)
			columns = lappend(columns, lfirst_node(TargetEntry, cell)->expr);
	definition->grouped = query->hasAggs || query->groupClause != NIL || having != NIL;
	if (definition->grouped)
		columns = split_at_grouping(&analysis, columns, having);
	definition->main.query = make_stage(&analysis, analysis.from, analysis.conditions, columns);
	return definition;
}

TippyDefinition *
tippy_view_definition(Oid view)
{
	uint64 generation = tippy_view_generation;
	TippyDefinition *definition;
	TippyRoleScope scope;
	MemoryContext context;
	MemoryContext caller;
	ListCell *cell;

	foreach (cell, definitions)
	{
		definition = lfirst(cell);
		if (definition->generation != generation)
		{
			definitions = foreach_delete_current(definitions, cell);
			MemoryContextDelete(definition->context);
		}
		else if (definition->view == view)
			return definition;
	}

	context = AllocSetContextCreate(CurrentMemoryContext, "tippy view", ALLOCSET_START_SMALL_SIZES);
	caller = MemoryContextSwitchTo(context);

	/* This should run no user's code.  If the planner finds some after all, it must not get the caller's rights. */
	tippy_view_become_owner(&scope, view);
	definition = tippy_view_analyze(tippy_view_query(view));
	tippy_scope_end(&scope);

	/* The schema is in the search_path of whatever the fingerprint covers. */
	if (definition->fingerprint != 0)
		definition->fingerprint = hash_combine64(definition->fingerprint, get_rel_namespace(view));
	definition->view = view;
	definition->context = context;
	definition->generation = generation;

	MemoryContextSwitchTo(TopMemoryContext);
	definitions = lappend(definitions, definition);
	MemoryContextSetParent(context, TopMemoryContext);
	MemoryContextSwitchTo(caller);
	return definition;
}
