/*
 * plan.c
 *	  Have the planner check constant requests, and use indexes for filters.
 *
 * doc_match(column, constant) becomes "conditions AND doc_recheck(column,
 * constant)", with conditions on whatever keys of that column the table indexes.
 * They need only be true of every document that matches.  Being ordinary
 * conditions, they also lead a look-up by a unique key to its node.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "nodes/pathnodes.h"
#include "nodes/supportnodes.h"
#include "optimizer/optimizer.h"
#include "parser/parse_func.h"
#include "parser/parse_oper.h"
#include "parser/parsetree.h"
#include "rewrite/rewriteHandler.h"
#include "utils/array.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "doc/call.h"
#include "doc/filter.h"
#include "doc/keys.h"
#include "route/access/ship.h"

/* GIN's work grows with the square of a query's entries. */
#define MOST_GIN_RANGES 1000

/* Something indexed: doc_id(), doc_key() or doc_keys() of the column. */
typedef struct Target
{
	const DocPath *path;
	Expr *key;
	bool several;
} Target;

/* Both ends belong to it. */
typedef struct Range
{
	Datum least;
	Datum greatest;
} Range;

PG_FUNCTION_INFO_V1(tippy_doc_support);

static Expr *condition_for(const DocFilter *filter, const DocPath *prefix, List *targets);

/* The expression is over relation 1, as in the catalogs. */
static List *
add_target(List *targets, Node *expression, const Var *document, Expr *column)
{
	FuncExpr *call = (FuncExpr *) expression;
	Target *target = palloc0(sizeof(Target));
	Const *path;

	if (!IsA(call, FuncExpr) || call->args == NIL || !IsA(linitial(call->args), Var) ||
		linitial_node(Var, call->args)->varattno != document->varattno)
		return targets;

	path = llast(call->args);
	target->several = tippy_is_own_function(call->funcid, "doc_keys");
	if (tippy_is_own_function(call->funcid, "doc_id"))
		target->path = doc_path(DOC_ID);
	else if ((target->several || tippy_is_own_function(call->funcid, "doc_key")) && IsA(path, Const) &&
			 !path->constisnull)
		target->path = doc_path(doc_bytes_of(path->constvalue));
	else
		return targets;

	linitial(call->args) = copyObjectImpl(document);
	target->key = column != NULL ? column : (Expr *) call;
	return lappend(targets, target);
}

static List *
add_column_target(List *targets, Relation rel, AttrNumber number, const Var *document)
{
	Form_pg_attribute attribute = TupleDescAttr(RelationGetDescr(rel), number - 1);
	Var *column = copyObjectImpl(document);

	if (attribute->attgenerated != ATTRIBUTE_GENERATED_STORED || attribute->atttypid != BYTEAOID)
		return targets;
	column->varattno = column->varattnosyn = number;
	column->varnosyn = column->varno;
	column->vartype = BYTEAOID;
	return add_target(targets, build_column_default(rel, number), document, (Expr *) column);
}

/* Can the table's other columns be used wherever this one is, and do they follow from it in every row? */
static bool
has_other_columns(PlannerInfo *root, Relation rel, const Var *document)
{
	ListCell *cell;

	foreach (cell, root->parse->targetList)
		if (root->parse->groupClause != NIL && lfirst_node(TargetEntry, cell)->ressortgroupref != 0 &&
			equal(lfirst_node(TargetEntry, cell)->expr, document))
			return false;
	return !rel->rd_rel->relhassubclass;
}

static List *
find_targets(PlannerInfo *root, Var *document)
{
	RangeTblEntry *rte = rt_fetch(document->varno, root->parse->rtable);
	List *targets = NIL;
	Relation rel;
	ListCell *cell;

	if (rte->rtekind != RTE_RELATION || (rte->relkind != RELKIND_RELATION && rte->relkind != RELKIND_MATVIEW &&
										 rte->relkind != RELKIND_PARTITIONED_TABLE))
		return NIL;

	rel = table_open(rte->relid, NoLock);
	foreach (cell, RelationGetIndexList(rel))
	{
		Relation index = index_open(lfirst_oid(cell), rte->rellockmode);
		AttrNumber first = index->rd_index->indkey.values[0];
		ListCell *expression;

		/* doc_key() may fail for a row that its index does not have. */
		if (index->rd_index->indisvalid && RelationGetIndexPredicate(index) == NIL)
		{
			if (first > 0 && has_other_columns(root, rel, document))
				targets = add_column_target(targets, rel, first, document);
			foreach (expression, RelationGetIndexExpressions(index))
				targets = add_target(targets, lfirst(expression), document, NULL);
		}
		index_close(index, NoLock);
	}
	table_close(rel, NoLock);
	return targets;
}

static Range *
new_range(Datum least, Datum greatest)
{
	Range *range = palloc(sizeof(Range));

	*range = (Range){least, greatest};
	return range;
}

static Range *
range_of_value(const DocTyped *value)
{
	Datum key = PointerGetDatum(doc_index_key(value));

	return new_range(key, key);
}

/* Every index key that begins so.  Long ones are in no order beyond their prefix. */
static Range *
range_of_prefix(DocText prefix)
{
	StringInfoData greatest;

	prefix.length = Min(prefix.length, DOC_KEY_PREFIX);
	initStringInfo(&greatest);
	appendBinaryStringInfo(&greatest, prefix.data, prefix.length);
	while (greatest.len > 0 && (uint8) greatest.data[greatest.len - 1] == PG_UINT8_MAX)
		greatest.len--;
	greatest.data[greatest.len - 1]++;
	return new_range(PointerGetDatum(doc_bytea(prefix)),
					 PointerGetDatum(doc_bytea((DocText){greatest.data, greatest.len})));
}

static Range *
range_of_comparison(const DocFilter *filter)
{
	DocText key = doc_bytes_of(PointerGetDatum(doc_index_key(&filter->operand)));
	Range *rank = range_of_prefix((DocText){key.data, 1});
	Range *equal = range_of_prefix(key);

	if (filter->kind == DOC_LT || filter->kind == DOC_LTE)
		return new_range(rank->least, equal->greatest);
	return new_range(equal->least, rank->greatest);
}

/* An array that equals the field is known by its first element. */
static List *
add_equal(List *ranges, const DocTyped *value)
{
	if (value->type == DOC_ARRAY && doc_count(value->value) > 0)
	{
		DocTyped first = doc_decode(doc_element(value->value, 0));

		ranges = lappend(ranges, range_of_value(&first));
	}
	return lappend(ranges, range_of_value(value));
}

/* A string's key is its rank and then its bytes. */
static List *
add_matching(List *ranges, const DocFilter *filter)
{
	DocText prefix = doc_regex_prefix(filter->operand.text, filter->operand.options);
	DocText key = doc_bytes_of(PointerGetDatum(doc_index_key(&(DocTyped){.type = DOC_STRING, .text = prefix})));

	key.length = Min(key.length, 1 + prefix.length);
	return lappend(lappend(ranges, range_of_prefix(key)), range_of_value(&filter->operand));
}

/* The ranges in which a value that passes this test has a key; false if there is no telling. */
static bool
find_ranges(const DocFilter *filter, List **ranges)
{
	DocType type = filter->operand.type;
	ListCell *cell;

	*ranges = NIL;
	switch (filter->kind)
	{
		case DOC_EQ:
			*ranges = add_equal(NIL, &filter->operand);
			return true;
		case DOC_LT:
		case DOC_LTE:
		case DOC_GT:
		case DOC_GTE:
			*ranges = list_make1(range_of_comparison(filter));
			return type != DOC_ARRAY && type != DOC_MIN_KEY && type != DOC_MAX_KEY;
		case DOC_MATCHES:
			*ranges = add_matching(NIL, filter);
			return true;
		case DOC_IN:
			for (int i = 0; i < filter->set.count; i++)
				*ranges = add_equal(*ranges, &filter->set.members[i]);
			foreach (cell, filter->children)
				*ranges = add_matching(*ranges, lfirst(cell));
			return true;
		default:
			return false;
	}
}

static bool
is_point(const Range *range)
{
	return doc_compare_keys(range->least, range->greatest) == 0;
}

/* Widen the range to take in another, or narrow it to what they share. */
static void
combine_ranges(Range *range, const Range *other, bool widen)
{
	if ((doc_compare_keys(other->least, range->least) < 0) == widen)
		range->least = other->least;
	if ((doc_compare_keys(other->greatest, range->greatest) > 0) == widen)
		range->greatest = other->greatest;
}

static Expr *
make_array(Datum *keys, int count)
{
	return (Expr *) makeConst(BYTEAARRAYOID, -1, InvalidOid, -1,
							  PointerGetDatum(construct_array(keys, count, BYTEAOID, -1, false, TYPALIGN_INT)), false,
							  false);
}

static Oid
find_operator(char *schema, char *name, Oid type)
{
	return LookupOperName(NULL, list_make2(makeString(schema), makeString(name)), type, type, false, -1);
}

static Expr *
make_test(Oid test, const Target *target, Expr *operand)
{
	Expr *clause = make_opclause(test, BOOLOID, false, copyObject(target->key), operand, InvalidOid, InvalidOid);

	set_opfuncid((OpExpr *) clause);
	return clause;
}

static Expr *
make_comparison(char *name, const Target *target, Datum key)
{
	return make_test(find_operator("pg_catalog", name, BYTEAOID), target,
					 (Expr *) makeConst(BYTEAOID, -1, InvalidOid, -1, key, false, false));
}

static Expr *
make_any(const Target *target, Datum *keys, int count)
{
	ScalarArrayOpExpr *any = makeNode(ScalarArrayOpExpr);

	any->opno = ByteaEqualOperator;
	any->opfuncid = get_opcode(any->opno);
	any->useOr = true;
	any->args = list_make2(copyObject(target->key), make_array(keys, count));
	any->location = -1;
	return (Expr *) any;
}

/* The planner expects no AND directly under an AND, nor an OR under an OR. */
static Expr *
make_junction(BoolExprType kind, List *clauses)
{
	List *flat = NIL;
	ListCell *cell;

	foreach (cell, clauses)
	{
		BoolExpr *clause = lfirst(cell);

		flat =
			IsA(clause, BoolExpr) && clause->boolop == kind ? list_concat(flat, clause->args) : lappend(flat, clause);
	}
	return list_length(flat) > 1 ? makeBoolExpr(kind, flat, -1) : flat != NIL ? linitial(flat) : NULL;
}

static Expr *
condition_on_key(const Target *target, List *ranges)
{
	Datum *points = palloc((list_length(ranges) + 1) * sizeof(Datum));
	List *alternatives = NIL;
	int count = 0;
	ListCell *cell;

	foreach (cell, ranges)
	{
		Range *range = lfirst(cell);

		if (is_point(range))
			points[count++] = range->least;
		else
			alternatives =
				lappend(alternatives, make_andclause(list_make2(make_comparison(">=", target, range->least),
																make_comparison("<=", target, range->greatest))));
	}

	/* "= ANY" of nothing would be false even for a null. */
	if (ranges == NIL)
		points[count++] = PointerGetDatum(doc_bytea(DOC_SEVERAL_KEYS));
	if (count == 1)
		alternatives = lappend(alternatives, make_comparison("=", target, points[0]));
	else if (count > 1)
		alternatives = lappend(alternatives, make_any(target, points, count));
	return make_junction(OR_EXPR, alternatives);
}

static int
compare_ranges(const ListCell *a, const ListCell *b)
{
	return doc_compare_keys(((Range *) lfirst(a))->least, ((Range *) lfirst(b))->least);
}

/* Too many ranges are joined with their neighbours. */
static Expr *
condition_on_keys(const Target *target, List *ranges)
{
	int run = list_length(ranges) / MOST_GIN_RANGES + 1;
	Datum *bounds = palloc(2 * list_length(ranges) * sizeof(Datum));
	int count = 0;

	list_sort(ranges, compare_ranges);
	for (int first = 0; first < list_length(ranges); first += run)
	{
		Range joined = *(Range *) list_nth(ranges, first);

		for (int i = first + 1; i < Min(first + run, list_length(ranges)); i++)
			combine_ranges(&joined, list_nth(ranges, i), true);
		bounds[count++] = joined.least;
		bounds[count++] = joined.greatest;
	}
	return make_test(find_operator("tippy", "<@>", BYTEAARRAYOID), target, make_array(bounds, count));
}

static const DocPath *
full_path(const DocPath *prefix, const DocPath *path)
{
	if (prefix == NULL)
		return path;
	return doc_path(
		doc_text(psprintf("%.*s.%.*s", prefix->text.length, prefix->text.data, path->text.length, path->text.data)));
}

static bool
has_position(const DocPath *path)
{
	for (int i = 0; i < path->count; i++)
		if (path->parts[i].index >= 0)
			return true;
	return false;
}

/*
 * Get the ranges for a test of the target's field.  Within $elemMatch an element
 * may be an array, in which the field is missing although it has no null key.
 */
static bool
ranges_for(const DocFilter *filter, const DocPath *prefix, const Target *target, List **ranges)
{
	ListCell *cell;

	if (filter->path == NULL || doc_compare_paths(full_path(prefix, filter->path), target->path) != 0 ||
		!find_ranges(filter, ranges))
		return false;
	foreach (cell, prefix != NULL ? *ranges : NIL)
		if (doc_bytes_of(((Range *) lfirst(cell))->least).data[0] == doc_rank(DOC_NULL))
			return false;
	return true;
}

/*
 * GIN would scan each half of "between" to its end, so they are joined.  Unless one
 * element has to pass all the tests, different ones may; then any document with
 * several keys is a candidate.
 */
static List *
add_conditions(List *conditions, List *tests, const DocPath *prefix, const Target *target, bool one_element)
{
	List *spans = NIL;
	ListCell *cell;

	foreach (cell, tests)
	{
		List *ranges;

		if (!ranges_for(lfirst(cell), prefix, target, &ranges))
			continue;
		if (!target->several)
			conditions = lappend(conditions, condition_on_key(target, ranges));
		else if (list_length(ranges) == 1 && !is_point(linitial(ranges)))
			spans = list_concat(spans, ranges);
		else
			conditions = lappend(conditions, condition_on_keys(target, ranges));
	}
	if (list_length(spans) > 1)
	{
		Datum several = PointerGetDatum(doc_bytea(DOC_SEVERAL_KEYS));

		for_each_from (cell, spans, 1)
			combine_ranges(linitial(spans), lfirst(cell), false);
		spans = one_element ? list_make1(linitial(spans)) : list_make2(linitial(spans), new_range(several, several));
	}
	return spans != NIL ? lappend(conditions, condition_on_keys(target, spans)) : conditions;
}

static List *
add_conjuncts(List *tests, const DocFilter *filter)
{
	ListCell *cell;

	check_stack_depth();
	if (filter->kind != DOC_AND)
		return lappend(tests, unconstify(DocFilter *, filter));
	foreach (cell, filter->children)
		tests = add_conjuncts(tests, lfirst(cell));
	return tests;
}

static List *
conditions_of_tests(List *tests, const DocPath *prefix, List *targets, bool one_element)
{
	List *conditions = NIL;
	ListCell *cell;

	foreach (cell, targets)
		conditions = add_conditions(conditions, tests, prefix, lfirst(cell), one_element);
	return conditions;
}

static Expr *
condition_for_any(const DocFilter *filter, const DocPath *prefix, List *targets)
{
	List *alternatives = NIL;
	ListCell *cell;

	foreach (cell, filter->children)
	{
		Expr *condition = condition_for(lfirst(cell), prefix, targets);

		if (condition == NULL)
			return NULL;
		alternatives = lappend(alternatives, condition);
	}
	return make_junction(OR_EXPR, alternatives);
}

/* An array that a path numbers is not expanded, so its elements have no keys. */
static Expr *
condition_for_element(const DocFilter *filter, const DocPath *prefix, List *targets)
{
	List *unnumbered = NIL;
	ListCell *cell;

	foreach (cell, targets)
		if (!has_position(((Target *) lfirst(cell))->path) &&
			doc_path_starts_with(((Target *) lfirst(cell))->path, full_path(prefix, filter->path)))
			unnumbered = lappend(unnumbered, lfirst(cell));
	if (unnumbered == NIL)
		return NULL;
	if (filter->kind == DOC_SOME_DOCUMENT)
		return condition_for(linitial(filter->children), full_path(prefix, filter->path), unnumbered);
	return make_junction(AND_EXPR,
						 conditions_of_tests(add_conjuncts(NIL, linitial(filter->children)), prefix, unnumbered, true));
}

/* NULL if there is none.  The prefix is the path of the arrays that $elemMatch has gone into. */
static Expr *
condition_for(const DocFilter *filter, const DocPath *prefix, List *targets)
{
	List *tests = add_conjuncts(NIL, filter);
	List *conditions = conditions_of_tests(tests, prefix, targets, false);
	ListCell *cell;

	CHECK_FOR_INTERRUPTS();
	foreach (cell, tests)
	{
		const DocFilter *test = lfirst(cell);
		Expr *condition = NULL;

		if (test->kind == DOC_OR)
			condition = condition_for_any(test, prefix, targets);
		else if (test->kind == DOC_SOME_VALUE || test->kind == DOC_SOME_DOCUMENT)
			condition = condition_for_element(test, prefix, targets);
		if (condition != NULL)
			conditions = lappend(conditions, condition);
	}
	return make_junction(AND_EXPR, conditions);
}

static Expr *
with_conditions(PlannerInfo *root, FuncExpr *match, const DocFilter *filter)
{
	Var *document = linitial(match->args);
	Oid types[] = {JSONBOID, JSONBOID};
	Expr *condition;
	Oid recheck;

	if (root == NULL || root->parse == NULL || !IsA(document, Var) || document->varlevelsup != 0 ||
		document->varattno <= 0 || document->varno < 1 || document->varno > list_length(root->parse->rtable) ||
		(condition = condition_for(filter, NULL, find_targets(root, document))) == NULL)
		return NULL;

	recheck = LookupFuncName(list_make2(makeString("tippy"), makeString("doc_recheck")), lengthof(types), types, false);
	return make_junction(AND_EXPR, list_make2(condition, makeFuncExpr(recheck, BOOLOID, match->args, InvalidOid,
																	  InvalidOid, COERCE_EXPLICIT_CALL)));
}

/* Compiling a request checks it, as MongoDB does even if there are no documents. */
Datum
tippy_doc_support(PG_FUNCTION_ARGS)
{
	SupportRequestSimplify *request = (SupportRequestSimplify *) PG_GETARG_POINTER(0);
	DocValue requests[DOC_MOST_REQUESTS] = {0};
	const char *function;
	void *compiled;
	ListCell *cell;

	if (!IsA(request, SupportRequestSimplify))
		PG_RETURN_POINTER(NULL);
	for_each_from (cell, request->fcall->args, 1)
	{
		Const *argument = lfirst(cell);

		if (!IsA(argument, Const) || argument->constisnull)
			PG_RETURN_POINTER(NULL);
		requests[foreach_current_index(cell) - 1] = doc_request(argument->constvalue);
	}

	function = get_func_name(request->fcall->funcid);
	compiled = doc_compiler_of(function)(requests);
	PG_RETURN_POINTER(strcmp(function, "doc_match") == 0 ? with_conditions(request->root, request->fcall, compiled) :
														   NULL);
}
