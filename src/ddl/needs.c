/*
 * needs.c
 *	  Find what must go to another node along with an object, and in which order.
 *
 * What an object depends on must go, or the object cannot.  Its "companions" go
 * if they can: the views over a table, and whatever a function's body mentions.
 */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/pg_am.h"
#include "catalog/pg_class.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_rewrite.h"
#include "catalog/pg_type.h"
#include "commands/extension.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"
#include "utils/typcache.h"

#include "ddl/internal.h"

/* Something that a whole depends on. */
typedef struct Need
{
	ObjectAddress *whole;
	ObjectAddress *user;
	bool can_wait; /* until the phase of parts */
} Need;

typedef struct Search
{
	HTAB *seen;
	List *waiting;	  /* Needs that are yet to be looked at */
	List *companions; /* wholes, likewise */
	List *script;
	bool skip_shared;
} Search;

static char
relation_kind(Oid classid, Oid objid)
{
	return classid == RelationRelationId ? get_rel_relkind(objid) : '\0';
}

static List *
add_need(List *needs, ObjectAddress *user, Oid classid, Oid objid, bool can_wait)
{
	Need *need = palloc(sizeof(Need));

	*need = (Need){tippy_whole_of(classid, objid), user, can_wait};
	return lappend(needs, need);
}

/* A sequence may be shared although a table of this node's owns it.  It then has no owner on the others. */
static bool
is_local_ownership(const FormData_pg_depend *dependency)
{
	return relation_kind(dependency->classid, dependency->objid) == RELKIND_SEQUENCE &&
		   relation_kind(dependency->refclassid, dependency->refobjid) != RELKIND_PARTITIONED_TABLE &&
		   dependency->refclassid == RelationRelationId && !tippy_table_is_shared(dependency->refobjid);
}

/* Append what "object", which is "whole" or a part of it, and its own parts need. */
static List *
add_needs(List *needs, ObjectAddress *whole, const ObjectAddress *object, bool can_wait)
{
	ListCell *cell;

	foreach (cell, tippy_dependencies(object))
	{
		Form_pg_depend dependency = lfirst(cell);

		if (dependency->deptype == DEPENDENCY_NORMAL)
			needs = add_need(needs, whole, dependency->refclassid, dependency->refobjid, can_wait);
		else if (dependency->deptype == DEPENDENCY_AUTO && !tippy_is_part(dependency) &&
				 !is_local_ownership(dependency))
			needs = add_need(needs, whole, dependency->refclassid, dependency->refobjid, true);
	}

	foreach (cell, tippy_dependents(object))
	{
		Form_pg_depend dependency = lfirst(cell);
		bool loose = whole->classId == RelationRelationId && dependency->deptype == DEPENDENCY_AUTO;
		char kind = relation_kind(dependency->classid, dependency->objid);

		if (tippy_is_part(dependency))
			needs = add_needs(needs, whole, tippy_object(dependency->classid, dependency->objid), can_wait || loose);
		else if (loose && (kind == RELKIND_SEQUENCE || kind == RELKIND_PARTITIONED_TABLE))
			needs = add_need(needs, whole, dependency->classid, dependency->objid, true);
	}
	return needs;
}

static List *
companions_of(const ObjectAddress *whole)
{
	List *companions = NIL;
	ListCell *cell;

	if (whole->classId == ProcedureRelationId)
		foreach (cell, tippy_sql_rows("SELECT classid, objid FROM tippy.mentioned_by($1)", whole->objectId, NULL))
		{
			List *row = lfirst(cell);

			companions = lappend(companions, tippy_whole_of(atooid(linitial(row)), atooid(lsecond(row))));
		}
	else if (whole->classId == RelationRelationId)
		foreach (cell, tippy_dependents(whole))
		{
			Form_pg_depend dependency = lfirst(cell);

			if (dependency->classid == RewriteRelationId)
				companions = tippy_objects_add(companions, tippy_whole_of(dependency->classid, dependency->objid));
		}
	return companions;
}

static bool
can_be_sent(const ObjectAddress *whole)
{
	switch (whole->classId)
	{
		case RelationRelationId:
		{
			char kind = get_rel_relkind(whole->objectId);

			if (kind == RELKIND_MATVIEW)
			{
				Oid method = GetSysCacheOid1(RELOID, Anum_pg_class_relam, ObjectIdGetDatum(whole->objectId));

				return GetSysCacheOid1(AMOID, Anum_pg_am_amhandler, ObjectIdGetDatum(method)) == F_HEAP_TABLEAM_HANDLER;
			}
			return kind == RELKIND_VIEW || kind == RELKIND_SEQUENCE || kind == RELKIND_PARTITIONED_TABLE ||
				   tippy_table_is_shared(whole->objectId);
		}
		case TypeRelationId:
			if (type_is_range(whole->objectId))
				return !OidIsValid(
					lookup_type_cache(whole->objectId, TYPECACHE_RANGE_INFO)->rng_canonical_finfo.fn_oid);
			return strchr("ecd", get_typtype(whole->objectId)) != NULL;
		case CollationRelationId:
		case NamespaceRelationId:
		case ProcedureRelationId:
			return true;
		default:
			return false;
	}
}

static Oid
schema_of(const ObjectAddress *object)
{
	if (!is_objectclass_supported(object->classId) || get_object_catcache_oid(object->classId) < 0)
		return InvalidOid;
	return get_object_namespace(object);
}

/*
 * The object to send for a whole: itself or its extension.  NULL if every server
 * has it, or if it cannot be sent; only then is "cure" set.
 */
static ObjectAddress *
supplier_of(ObjectAddress *whole, const char **cure)
{
	Oid extension;

	*cure = NULL;
	if (whole->objectId < FirstNormalObjectId &&
		!(whole->classId == NamespaceRelationId && whole->objectId == PG_PUBLIC_NAMESPACE))
		return NULL;

	extension = getExtensionOfObject(whole->classId, whole->objectId);
	if (OidIsValid(extension))
		return extension != get_extension_oid("tippy", false) ? tippy_object(ExtensionRelationId, extension) : NULL;

	if (isAnyTempNamespace(whole->classId == NamespaceRelationId ? whole->objectId : schema_of(whole)))
		*cure = "Use an object that is not temporary.";
	else if (can_be_sent(whole))
		return whole;
	else if (whole->classId == RelationRelationId)
		*cure = "Refer to a tippy table instead.";
	else
		*cure = "Put it in an extension, and create that on every node.";
	return NULL;
}

static bool
belongs_to_local_table(const ObjectAddress *whole)
{
	ListCell *cell;

	foreach (cell, tippy_dependencies(whole))
		if (is_local_ownership(lfirst(cell)))
			return true;
	return false;
}

/*
 * Can a whole be shared without drawing in a table of this node's, or a sequence
 * of one?  Those in "sent" count as shared.  "tried" gets all that were looked at.
 */
static bool
can_follow(ObjectAddress *whole, HTAB *sent, HTAB *tried)
{
	const char *cure;
	ListCell *cell;

	check_stack_depth();
	if (hash_search(sent, whole, HASH_FIND, NULL) != NULL || !tippy_object_set_add(tried, whole) ||
		tippy_object_is_shared(whole))
		return true;
	if (supplier_of(whole, &cure) != whole)
		return cure == NULL;
	if (relation_kind(whole->classId, whole->objectId) == RELKIND_PARTITIONED_TABLE || belongs_to_local_table(whole))
		return false;

	foreach (cell, add_needs(NIL, whole, whole, false))
		if (!can_follow(((Need *) lfirst(cell))->whole, sent, tried))
			return false;
	return true;
}

static bool
can_join(ObjectAddress *whole, HTAB *sent)
{
	HTAB *tried = tippy_object_set();
	const char *cure;
	bool result =
		!tippy_object_is_shared(whole) && supplier_of(whole, &cure) == whole && can_follow(whole, sent, tried);

	hash_destroy(tried);
	return result;
}

/* Is this a whole that is not shared yet, and could be? */
bool
tippy_can_share(ObjectAddress *whole)
{
	HTAB *nothing = tippy_object_set();
	bool result = can_join(whole, nothing);

	hash_destroy(nothing);
	return result;
}

bool
tippy_needs_shared_relation(ObjectAddress *whole)
{
	ListCell *cell;

	foreach (cell, add_needs(NIL, whole, whole, false))
	{
		const ObjectAddress *needed = ((Need *) lfirst(cell))->whole;

		if (needed->classId == RelationRelationId && tippy_object_is_shared(needed))
			return true;
	}
	return false;
}

static List *
add_schema(List *schemas, Oid schema)
{
	return OidIsValid(schema) ? list_append_unique_oid(schemas, schema) : schemas;
}

static void visit(Search *search, ObjectAddress *whole, bool send);

static void
visit_need(Search *search, const Need *need)
{
	const char *cure;
	ObjectAddress *supplier = supplier_of(need->whole, &cure);

	if (cure != NULL)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("cannot share %s with other nodes, because it depends on %s",
							   getObjectDescription(need->user, false), getObjectDescription(need->whole, false)),
						errhint("%s", cure)));
	if (supplier != NULL && !(search->skip_shared && tippy_object_is_shared(supplier)))
		visit(search, supplier, true);
}

/* Nobody may change an object on this node alone while it is becoming shared. */
static void
hold_still(const ObjectAddress *whole)
{
	LockDatabaseObject(whole->classId, whole->objectId, 0, ShareLock);
	if (whole->classId == RelationRelationId)
		LockRelationOid(whole->objectId, AccessShareLock);
	if (!tippy_object_exists(whole))
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("an object that is to be shared was dropped concurrently")));
}

/* Add what a whole needs to the script, and then, if "send" is set, the whole. */
static void
visit(Search *search, ObjectAddress *whole, bool send)
{
	List *schemas = NIL;
	TippyRecipe *recipe;
	ListCell *cell;

	check_stack_depth();
	CHECK_FOR_INTERRUPTS();
	if (!tippy_object_set_add(search->seen, whole))
		return;

	if (whole->classId != ExtensionRelationId)
	{
		if (!tippy_object_is_shared(whole))
			hold_still(whole);

		schemas = add_schema(schemas, schema_of(whole));
		foreach (cell, add_needs(NIL, whole, whole, false))
		{
			Need *need = lfirst(cell);

			schemas = add_schema(schemas, schema_of(need->whole));
			if (need->can_wait)
				search->waiting = lappend(search->waiting, need);
			else
				visit_need(search, need);
		}
		if (search->skip_shared && (send || whole->classId == ProcedureRelationId))
			search->companions = list_concat(search->companions, companions_of(whole));
	}
	if (!send)
		return;

	recipe = tippy_recipe(whole);
	foreach (cell, schemas)
		recipe->schemas = lappend(recipe->schemas, get_namespace_name(lfirst_oid(cell)));
	search->script = lappend(search->script, recipe);
}

/* Visit a whole that was asked for, after those of its kind that its first phase needs. */
static void
visit_in_order(Search *search, ObjectAddress *whole, HTAB *pending, bool send)
{
	ListCell *cell;

	check_stack_depth();
	if (hash_search(pending, whole, HASH_REMOVE, NULL) == NULL)
		return;
	foreach (cell, add_needs(NIL, whole, whole, false))
		if (!((Need *) lfirst(cell))->can_wait)
			visit_in_order(search, ((Need *) lfirst(cell))->whole, pending, send);
	visit(search, whole, send);
}

/* A script for some wholes and their needs, less what the reader has.  Raises if anything cannot be sent. */
List *
tippy_script_for(List *wholes, TippyReaderHas has)
{
	Search search = {.seen = tippy_object_set(), .skip_shared = has != TIPPY_HAS_NOTHING};
	HTAB *pending = tippy_object_set();
	int waited = 0;
	ListCell *cell;

	foreach (cell, wholes)
		tippy_object_set_add(pending, lfirst(cell));
	foreach (cell, wholes)
		visit_in_order(&search, lfirst(cell), pending, has != TIPPY_HAS_ALL_SHARED);

	for (int tried = 0; waited < list_length(search.waiting) || tried < list_length(search.companions);)
	{
		if (waited < list_length(search.waiting))
			visit_need(&search, list_nth(search.waiting, waited++));
		else if (can_join(list_nth(search.companions, tried++), search.seen))
			visit(&search, list_nth(search.companions, tried - 1), true);
	}
	hash_destroy(pending);
	hash_destroy(search.seen);
	return search.script;
}
