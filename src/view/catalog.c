/*
 * catalog.c
 *	  Find views in PostgreSQL's catalogs.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/pg_am.h"
#include "catalog/pg_class.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_depend.h"
#include "catalog/pg_index.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_rewrite.h"
#include "commands/defrem.h"
#include "miscadmin.h"
#include "rewrite/rewriteSupport.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "view/catalog.h"

uint64 tippy_view_generation = 1;

static void
relation_changed(Datum argument, Oid relid)
{
	tippy_view_generation++;
}

static void
object_changed(Datum argument, int cache, uint32 hash)
{
	tippy_view_generation++;
}

void
tippy_view_catalog_init(void)
{
	CacheRegisterRelcacheCallback(relation_changed, 0);
	CacheRegisterSyscacheCallback(PROCOID, object_changed, 0);
	CacheRegisterSyscacheCallback(TYPEOID, object_changed, 0);
	CacheRegisterSyscacheCallback(CONSTROID, object_changed, 0);
	CacheRegisterSyscacheCallback(AUTHOID, object_changed, 0);
	CacheRegisterSyscacheCallback(AUTHMEMROLEMEM, object_changed, 0);
}

/* A copy of the relation's row, or NULL. */
static Form_pg_class
class_row(Oid relid)
{
	HeapTuple tuple = SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(relid));

	return HeapTupleIsValid(tuple) ? (Form_pg_class) GETSTRUCT(tuple) : NULL;
}

bool
tippy_is_view_relation(Oid relid)
{
	Form_pg_class relation = class_row(relid);

	return relation != NULL && relation->relkind == RELKIND_MATVIEW &&
		   relation->relam == get_am_oid(TIPPY_VIEW_METHOD, true);
}

bool
tippy_is_view_method(const char *method)
{
	return strcmp(method != NULL ? method : default_table_access_method, TIPPY_VIEW_METHOD) == 0;
}

Oid
tippy_view_owner(Oid view)
{
	Form_pg_class relation = class_row(view);

	return relation != NULL ? relation->relowner : InvalidOid;
}

Query *
tippy_view_query(Oid view)
{
	HeapTuple rule = SearchSysCacheCopy2(RULERELNAME, ObjectIdGetDatum(view), CStringGetDatum(ViewSelectRuleName));
	Datum action;
	bool isnull;

	if (!HeapTupleIsValid(rule))
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_TABLE), errmsg("view with OID %u does not exist", view)));
	action = SysCacheGetAttr(RULERELNAME, rule, Anum_pg_rewrite_ev_action, &isnull);
	return linitial_node(Query, (List *) stringToNode(TextDatumGetCString(action)));
}

/* Copies of the rows of a catalog that have these OIDs in the leading columns of an index. */
static List *
catalog_rows(Oid catalog, Oid index, int count, const AttrNumber *columns, const Oid *values)
{
	Relation rel = table_open(catalog, AccessShareLock);
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;
	List *rows = NIL;

	for (int i = 0; i < count; i++)
		ScanKeyInit(&keys[i], columns[i], BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(values[i]));
	scan = systable_beginscan(rel, index, true, NULL, count, keys);
	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
		rows = lappend(rows, heap_copytuple(tuple));
	systable_endscan(scan);
	table_close(rel, AccessShareLock);
	return rows;
}

static Oid
relation_of_rule(Oid rule)
{
	List *rows = catalog_rows(RewriteRelationId, RewriteOidIndexId, 1, (AttrNumber[]){Anum_pg_rewrite_oid}, &rule);

	return rows != NIL ? ((Form_pg_rewrite) GETSTRUCT((HeapTuple) linitial(rows)))->ev_class : InvalidOid;
}

/* The rows of pg_depend for what depends on an object. */
static List *
dependencies_on(Oid classid, Oid objid)
{
	static const AttrNumber columns[] = {Anum_pg_depend_refclassid, Anum_pg_depend_refobjid};

	return catalog_rows(DependRelationId, DependReferenceIndexId, 2, columns, (Oid[]){classid, objid});
}

/* The views that depend on an object, themselves or through their queries. */
static List *
dependent_views(Oid classid, Oid objid)
{
	List *views = NIL;
	ListCell *cell;

	foreach (cell, dependencies_on(classid, objid))
	{
		Form_pg_depend dependency = (Form_pg_depend) GETSTRUCT((HeapTuple) lfirst(cell));
		Oid relid = dependency->classid == RewriteRelationId  ? relation_of_rule(dependency->objid) :
					dependency->classid == RelationRelationId ? dependency->objid :
																InvalidOid;

		if (OidIsValid(relid) && tippy_is_view_relation(relid))
			views = list_append_unique_oid(views, relid);
	}
	return views;
}

List *
tippy_all_views(void)
{
	Oid method = get_am_oid(TIPPY_VIEW_METHOD, true);

	return OidIsValid(method) ? dependent_views(AccessMethodRelationId, method) : NIL;
}

List *
tippy_links_to_parents(Oid relid)
{
	return catalog_rows(InheritsRelationId, InheritsRelidSeqnoIndexId, 1, (AttrNumber[]){Anum_pg_inherits_inhrelid},
						&relid);
}

Oid
tippy_link_parent(HeapTuple link)
{
	return ((Form_pg_inherits) GETSTRUCT(link))->inhparent;
}

List *
tippy_views_over(Oid relid)
{
	List *views = dependent_views(RelationRelationId, relid);
	ListCell *cell;

	check_stack_depth();
	foreach (cell, tippy_links_to_parents(relid))
		views = list_concat_unique_oid(views, tippy_views_over(tippy_link_parent(lfirst(cell))));
	return views;
}

/* A function can be reached through operators and through other functions' defaults, which may form a cycle. */
static List *
views_reaching(const ObjectAddress *callee, ObjectAddresses *seen)
{
	List *views;
	ListCell *cell;

	if (object_address_present(callee, seen))
		return NIL;
	check_stack_depth();
	add_exact_object_address(callee, seen);
	views = dependent_views(callee->classId, callee->objectId);
	foreach (cell, dependencies_on(callee->classId, callee->objectId))
	{
		Form_pg_depend dependency = (Form_pg_depend) GETSTRUCT((HeapTuple) lfirst(cell));

		if (dependency->classid == OperatorRelationId || dependency->classid == ProcedureRelationId)
			views = list_concat_unique_oid(
				views, views_reaching(&(ObjectAddress){dependency->classid, dependency->objid}, seen));
	}
	return views;
}

List *
tippy_views_calling(Oid function)
{
	return views_reaching(&(ObjectAddress){ProcedureRelationId, function}, new_object_addresses());
}

List *
tippy_relations_read_by(Oid relid)
{
	static const AttrNumber columns[] = {Anum_pg_depend_classid, Anum_pg_depend_objid};
	Oid rule = get_rewrite_oid(relid, ViewSelectRuleName, true);
	List *relations = NIL;
	ListCell *cell;

	check_stack_depth();
	foreach (cell, catalog_rows(DependRelationId, DependDependerIndexId, 2, columns, (Oid[]){RewriteRelationId, rule}))
	{
		Form_pg_depend dependency = (Form_pg_depend) GETSTRUCT((HeapTuple) lfirst(cell));
		Oid named = dependency->refobjid;

		if (dependency->refclassid == RelationRelationId && named != relid && !list_member_oid(relations, named))
			relations =
				list_concat_unique_oid(lappend_oid(relations, named), get_rel_relkind(named) == RELKIND_VIEW ?
																		  tippy_relations_read_by(named) :
																		  find_all_inheritors(named, NoLock, NULL));
	}
	return relations;
}

List *
tippy_domain_constraints(Oid domain)
{
	List *constraints = NIL;
	ListCell *cell;

	foreach (cell, catalog_rows(ConstraintRelationId, ConstraintTypidIndexId, 1,
								(AttrNumber[]){Anum_pg_constraint_contypid}, &domain))
		constraints = lappend_oid(constraints, ((Form_pg_constraint) GETSTRUCT((HeapTuple) lfirst(cell)))->oid);
	list_sort(constraints, list_oid_cmp);
	return constraints;
}

bool
tippy_is_row_index(Oid index)
{
	HeapTuple tuple = SearchSysCacheCopy1(INDEXRELID, ObjectIdGetDatum(index));
	Form_pg_class relation = class_row(index);
	Form_pg_index form;
	FuncExpr *call;
	Datum expressions;
	bool isnull;

	if (!HeapTupleIsValid(tuple) || relation == NULL || relation->relam != BTREE_AM_OID)
		return false;
	form = (Form_pg_index) GETSTRUCT(tuple);
	if (!form->indisvalid || form->indkey.values[0] != 0 || !heap_attisnull(tuple, Anum_pg_index_indpred, NULL))
		return false;

	expressions = SysCacheGetAttr(INDEXRELID, tuple, Anum_pg_index_indexprs, &isnull);
	call = linitial((List *) stringToNode(TextDatumGetCString(expressions)));
	return IsA(call, FuncExpr) && get_func_namespace(call->funcid) == get_namespace_oid("tippy", true) &&
		   strcmp(get_func_name(call->funcid), "view_row_hash") == 0 && IsA(linitial(call->args), Var) &&
		   linitial_node(Var, call->args)->varattno == 0;
}

void
tippy_view_become_owner(TippyRoleScope *scope, Oid view)
{
	const char *schema = get_namespace_name(get_rel_namespace(view));

	tippy_become_owner(scope, tippy_view_owner(view));
	(void) set_config_option("search_path",
							 psprintf("%s, public, pg_temp", quote_identifier(schema ? schema : "public")), PGC_USERSET,
							 PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
}
