/*
 * replay.c
 *	  Make the objects of another node's script.
 *
 * Defining an object can run its owner's code, to fold a constant or to check a
 * literal, so the owner does it and not a superuser.  An owner need not have
 * any right to the schemas involved (ALTER ... OWNER gives none), and is lent
 * them meanwhile.  Privileges come last, when nothing is left to define.  Tables
 * of different owners are linked by the calling role, as on their first node.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/indexing.h"
#include "catalog/namespace.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_namespace.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "common/compat.h"
#include "ddl/internal.h"

/* A schema's privileges, as they were before some were lent. */
typedef struct Loan
{
	ObjectAddress schema;
	Acl *acl;
} Loan;

PG_FUNCTION_INFO_V1(tippy_set_privileges);

static Oid
find_object(Oid classid, const char *identity)
{
	List *rows = tippy_sql_rows("SELECT tippy.find_object($1, $2)", classid, identity);
	const char *oid = linitial((List *) linitial(rows));

	return oid != NULL ? atooid(oid) : InvalidOid;
}

/* Replace the privileges of an object or a column, and return the old ones.  NULL is the default. */
static Acl *
swap_acl(const ObjectAddress *object, const Acl *acl)
{
	bool is_column = object->objectSubId != 0;
	Relation catalog = table_open(is_column ? AttributeRelationId : object->classId, RowExclusiveLock);
	int column = is_column ? Anum_pg_attribute_attacl : get_object_attnum_acl(object->classId);
	HeapTuple tuple =
		is_column ? SearchSysCacheCopyAttNum(object->objectId, (int16) object->objectSubId) :
					SearchSysCacheCopy1(get_object_catcache_oid(object->classId), ObjectIdGetDatum(object->objectId));
	Datum value = PointerGetDatum(acl);
	bool isnull = acl == NULL;
	Datum old_value;
	bool was_null;
	Acl *old;
	Oid *old_roles;
	Oid *new_roles;
	int old_count;
	int new_count;

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for object %u", object->objectId);
	old_value = heap_getattr(tuple, column, RelationGetDescr(catalog), &was_null);
	old = was_null ? NULL : DatumGetAclPCopy(old_value);

	tuple = heap_modify_tuple_by_cols(tuple, RelationGetDescr(catalog), 1, &column, &value, &isnull);
	CatalogTupleUpdate(catalog, &tuple->t_self, tuple);

	old_count = aclmembers(old, &old_roles);
	new_count = aclmembers(acl, &new_roles);
	updateAclDependencies(object->classId, object->objectId, object->objectSubId, tippy_object_owner(object), old_count,
						  old_roles, new_count, new_roles);
	table_close(catalog, RowExclusiveLock);
	CommandCounterIncrement();
	return old;
}

/* GRANT cannot do this: it starts from this node's default privileges, and chooses the grantor. */
Datum
tippy_set_privileges(PG_FUNCTION_ARGS)
{
	Oid classid = PG_GETARG_OID(0);
	char *identity = text_to_cstring(PG_GETARG_TEXT_PP(1));
	const char *column = NameStr(*PG_GETARG_NAME(2));
	Acl *acl = PG_GETARG_ACL_P(3);
	ObjectAddress *object = tippy_object(classid, find_object(classid, identity));
	ObjectType type;

	if (*column != '\0' && classid == RelationRelationId)
		object->objectSubId = get_attnum(object->objectId, column);
	if (!OidIsValid(object->objectId) || get_object_attnum_acl(classid) == InvalidAttrNumber ||
		(*column != '\0' && object->objectSubId == 0))
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_OBJECT), errmsg("cannot set the privileges of %s", identity)));

	type = get_object_type(classid, object->objectId);
	if (object->objectSubId == 0 &&
		aclequal(acl, acldefault(tippy_is_view(object) ? OBJECT_TABLE : type, tippy_object_owner(object))))
		acl = NULL;
	swap_acl(object, acl);
	PG_RETURN_VOID();
}

static List *
lend_schemas(const TippyRecipe *recipe, Oid role)
{
	List *loans = NIL;
	ListCell *cell;

	foreach (cell, recipe->schemas)
	{
		ObjectAddress *schema = tippy_object(NamespaceRelationId, get_namespace_oid(lfirst(cell), true));
		AclMode needed = foreach_current_index(cell) == 0 ? ACL_USAGE | ACL_CREATE : ACL_USAGE;
		AclItem item = {.ai_grantee = role, .ai_privs = needed};
		Loan *loan;

		if (!OidIsValid(schema->objectId) ||
			(tippy_schema_permits(schema->objectId, role, ACL_USAGE) &&
			 (needed == ACL_USAGE || tippy_schema_permits(schema->objectId, role, ACL_CREATE))))
			continue;
		item.ai_grantor = tippy_object_owner(schema);

		loan = palloc(sizeof(Loan));
		loan->schema = *schema;
		loan->acl =
			swap_acl(schema, aclupdate(make_empty_acl(), &item, ACL_MODECHG_ADD, item.ai_grantor, DROP_RESTRICT));
		loans = lappend(loans, loan);
	}
	return loans;
}

static void
name_recipe(void *recipe)
{
	errcontext("copying the definition of %s", ((const TippyRecipe *) recipe)->description);
}

static Oid
find_owner(const TippyRecipe *recipe)
{
	Oid role = get_role_oid(recipe->owner, true);

	if (!OidIsValid(role))
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_OBJECT), errmsg("role \"%s\" does not exist", recipe->owner),
						errhint("Roles belong to a server. Create the role on every node.")));
	return role;
}

static Oid
role_for_phase(const TippyRecipe *recipe, TippyScriptPhase phase)
{
	if (phase >= TIPPY_SCRIPT_TRIMMINGS || *recipe->owner == '\0')
		return BOOTSTRAP_SUPERUSERID;
	if ((phase == TIPPY_SCRIPT_KEYS || phase == TIPPY_SCRIPT_LINKS) && !recipe->owner_links)
		return GetUserId();
	return find_owner(recipe);
}

static bool
has_phase(const TippyRecipe *recipe, TippyScriptPhase phase)
{
	ListCell *cell;

	foreach (cell, recipe->steps)
		if (((const TippyStep *) lfirst(cell))->phase == phase)
			return true;
	return false;
}

static void
run_phase(TippyRecipe *recipe, TippyScriptPhase phase)
{
	ErrorContextCallback context = {error_context_stack, name_recipe, recipe};
	Oid role;
	List *loans = NIL;
	TippyRoleScope scope;
	ListCell *cell;

	if (!has_phase(recipe, phase))
		return;
	error_context_stack = &context;
	role = role_for_phase(recipe, phase);

	/* The calling role makes its own objects with its own rights. */
	if (role != GetUserId())
		loans = lend_schemas(recipe, role);

	tippy_sql_begin(&scope, role);
	tippy_set_local("session_replication_role", "replica");
	foreach (cell, recipe->steps)
	{
		const TippyStep *step = lfirst(cell);

		if (step->phase == phase)
			tippy_sql_run(step->sql);
	}
	tippy_scope_end(&scope);

	foreach (cell, loans)
	{
		const Loan *loan = lfirst(cell);

		swap_acl(&loan->schema, loan->acl);
	}
	error_context_stack = context.previous;
}

/* This node has an object of the same name.  It becomes the shared one, if it is just the same. */
static void
check_namesake(const TippyRecipe *recipe)
{
	const char *theirs = tippy_recipe_text(recipe);
	const char *ours;

	if (recipe->object.classId == RelationRelationId)
		ereport(ERROR, (errcode(ERRCODE_DUPLICATE_TABLE), errmsg("relation %s already exists", recipe->identity),
						errdetail("It belongs to this node alone, and a shared relation needs its name on every node."),
						errhint("Rename or drop it.")));

	ours = tippy_recipe_text(tippy_recipe(&recipe->object));
	if (strcmp(ours, theirs) != 0)
		ereport(ERROR, (errcode(ERRCODE_DUPLICATE_OBJECT),
						errmsg("%s already exists with another definition", recipe->description),
						errdetail("This node has: %s\nThe cluster needs: %s", tippy_first_difference(ours, theirs),
								  tippy_first_difference(theirs, ours)),
						errhint("Make the definitions the same, or rename or drop this node's.")));
}

/* Find or make an object, without its parts.  Returns true if it was made. */
static bool
provide(TippyRecipe *recipe)
{
	ObjectAddress *object = &recipe->object;

	object->objectId = find_object(object->classId, recipe->identity);
	if (OidIsValid(object->objectId))
	{
		if (object->classId != RelationRelationId && object->classId != ExtensionRelationId)
			LockDatabaseObject(object->classId, object->objectId, 0, ShareLock);
		check_namesake(recipe);
		return false;
	}
	if (object->classId == ExtensionRelationId)
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_OBJECT), errmsg("%s does not exist", recipe->description),
						errdetail("A shared object needs it."),
						errhint("Run %s on every node.", ((const TippyStep *) linitial(recipe->steps))->sql)));

	run_phase(recipe, TIPPY_SCRIPT_CREATE);
	object->objectId = find_object(object->classId, recipe->identity);
	return true;
}

/*
 * Make the script's objects, and count them as shared.  An object that a member
 * has already keeps its privileges; a joining node takes over the cluster's.
 */
void
tippy_script_replay(List *script, bool joining)
{
	List *made = NIL;
	List *to_trim = NIL;
	ListCell *cell;

	foreach (cell, script)
	{
		TippyRecipe *recipe = lfirst(cell);
		Oid classid = recipe->object.classId;
		bool is_new = provide(recipe);

		if (classid == ExtensionRelationId)
			continue;
		if (joining || !tippy_object_is_shared(&recipe->object))
			tippy_register_object(&recipe->object, joining && is_new);
		if (is_new)
			made = lappend(made, recipe);
		if (!is_new && !joining)
			continue;

		/* The calling role may need its rights to a new schema at once. */
		if (classid == NamespaceRelationId)
			run_phase(recipe, TIPPY_SCRIPT_TRIMMINGS);
		else
			to_trim = lappend(to_trim, recipe);
	}

	for (TippyScriptPhase phase = TIPPY_SCRIPT_PARTS; phase < TIPPY_SCRIPT_TRIMMINGS; phase++)
		foreach (cell, made)
			run_phase(lfirst(cell), phase);
	foreach (cell, to_trim)
	{
		run_phase(lfirst(cell), TIPPY_SCRIPT_TRIMMINGS);
		run_phase(lfirst(cell), TIPPY_SCRIPT_PLACEMENT);
	}
}
