/*
 * uses.c
 *	  The functions and types on which the meaning of a view's query rests.
 *
 * A row is taken out of a view by evaluating it again, which must give the same
 * result.  So the view is built anew when the fingerprint of these changes.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/transam.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "common/hashfn.h"
#include "nodes/nodeFuncs.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"
#include "utils/typcache.h"

#include "view/catalog.h"
#include "view/definition.h"

static void
mix(TippyDefinition *definition, uint64 value)
{
	definition->fingerprint = hash_combine64(definition->fingerprint, value);
}

static HeapTuple
function_tuple(Oid function)
{
	HeapTuple tuple = SearchSysCacheCopy1(PROCOID, ObjectIdGetDatum(function));

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for function %u", function);
	return tuple;
}

static bool
note_function(Oid function, void *context)
{
	static const AttrNumber code_columns[] = {Anum_pg_proc_prosrc, Anum_pg_proc_probin, Anum_pg_proc_prosqlbody,
											  Anum_pg_proc_proargdefaults, Anum_pg_proc_proconfig};
	TippyDefinition *definition = context;
	HeapTuple tuple;
	Form_pg_proc form;

	definition->functions = list_append_unique_oid(definition->functions, function);
	if (function < FirstNormalObjectId)
		return false;

	tuple = function_tuple(function);
	form = (Form_pg_proc) GETSTRUCT(tuple);
	mix(definition, form->proisstrict);
	mix(definition, form->prosecdef ? form->proowner : InvalidOid);
	for (size_t i = 0; i < lengthof(code_columns); i++)
	{
		bool isnull;
		Datum value = SysCacheGetAttr(PROCOID, tuple, code_columns[i], &isnull);

		mix(definition, isnull ? 0 : datum_image_hash(value, false, -1));
	}
	return false;
}

/* A composite type can gain and lose fields while it is in use. */
static void
note_type(Oid type, TippyDefinition *definition)
{
	Oid element;

	type = getBaseType(type);
	if (type < FirstNormalObjectId)
		return;
	if (OidIsValid(element = get_element_type(type)) || OidIsValid(element = get_range_subtype(type)))
		note_type(element, definition);
	else if (get_typtype(type) == TYPTYPE_COMPOSITE)
	{
		TupleDesc fields = lookup_rowtype_tupdesc_copy(type, -1);

		for (int i = 0; i < fields->natts; i++)
		{
			mix(definition, TupleDescAttr(fields, i)->atttypid);
			if (!TupleDescAttr(fields, i)->attisdropped)
				note_type(TupleDescAttr(fields, i)->atttypid, definition);
		}
	}
}

/* A row that passed a cast when it came would be checked by the new constraints when it goes. */
static void
note_domain(Oid domain, TippyDefinition *definition)
{
	HeapTuple tuple = SearchSysCacheCopy1(TYPEOID, ObjectIdGetDatum(domain));
	Form_pg_type type = HeapTupleIsValid(tuple) ? (Form_pg_type) GETSTRUCT(tuple) : NULL;
	ListCell *cell;

	if (type == NULL || type->typtype != TYPTYPE_DOMAIN)
		return;
	mix(definition, type->typnotnull);
	foreach (cell, tippy_domain_constraints(domain))
		mix(definition, lfirst_oid(cell));
	note_domain(type->typbasetype, definition);
}

/* The planner's expand_function_arguments() would convert a literal for a polymorphic default, and so check domains. */
List *
tippy_view_call_arguments(const FuncExpr *call)
{
	HeapTuple tuple = function_tuple(call->funcid);
	Form_pg_proc form = (Form_pg_proc) GETSTRUCT(tuple);
	Bitmapset *given = NULL;
	List *arguments = NIL;
	bool isnull;
	Datum defaults = SysCacheGetAttr(PROCOID, tuple, Anum_pg_proc_proargdefaults, &isnull);
	ListCell *cell;

	foreach (cell, call->args)
	{
		NamedArgExpr *named = IsA(lfirst(cell), NamedArgExpr) ? lfirst(cell) : NULL;

		given = bms_add_member(given, named != NULL ? named->argnumber : foreach_current_index(cell));
		arguments = lappend(arguments, named != NULL ? named->arg : lfirst(cell));
	}
	foreach (cell, isnull ? NIL : (List *) stringToNode(TextDatumGetCString(defaults)))
		if (!bms_is_member(form->pronargs - form->pronargdefaults + foreach_current_index(cell), given))
			arguments = lappend(arguments, lfirst(cell));
	return arguments;
}

static bool
note_uses(Node *node, void *definition)
{
	if (node == NULL)
		return false;
	if (IsA(node, Var) || IsA(node, Const) || IsA(node, RowExpr) || IsA(node, FuncExpr))
		note_type(exprType(node), definition);
	if (IsA(node, CoerceToDomain))
		note_domain(exprType(node), definition);

	/* A type's input and output need no privilege, and cannot be written in SQL. */
	if (!IsA(node, CoerceViaIO))
		(void) check_functions_in_node(node, note_function, definition);
	if (IsA(node, FuncExpr))
		node = (Node *) tippy_view_call_arguments((FuncExpr *) node);
	return expression_tree_walker(node, note_uses, definition);
}

void
tippy_view_note_uses(TippyDefinition *definition, List *expressions)
{
	(void) note_uses((Node *) expressions, definition);
}
