/*
 * script.c
 *	  Describe shared objects, and all that they need, for another node.
 *
 * A script is a List of recipes, each after those that its first phase needs.
 * It is written from the catalogs, so it holds the names that PostgreSQL chose
 * and does not depend on the statements or settings that made the objects.
 */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "commands/extension.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "common/wire.h"
#include "ddl/internal.h"

#define STEPS_OF(function) \
	"SELECT phase, statement FROM tippy." function "($1) WHERE statement IS NOT NULL " \
	"ORDER BY phase, rank, statement COLLATE \"C\""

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
	List *waiting; /* Needs that are yet to be looked at */
	List *script;
	bool skip_shared;
} Search;

static const char *
steps_query(Oid classid)
{
	switch (classid)
	{
		case RelationRelationId:
			return STEPS_OF("describe_table");
		case TypeRelationId:
			return STEPS_OF("describe_type");
		case ProcedureRelationId:
			return STEPS_OF("describe_function");
		case NamespaceRelationId:
			return STEPS_OF("describe_schema");
		default:
			Assert(classid == ExtensionRelationId);
			return STEPS_OF("describe_extension");
	}
}

/* Schemas and extensions are not made by their owners, and may have others on each node. */
static bool
owner_matters(Oid classid)
{
	return classid != NamespaceRelationId && classid != ExtensionRelationId;
}

TippyRecipe *
tippy_recipe(const ObjectAddress *whole)
{
	TippyRecipe *recipe = palloc0(sizeof(TippyRecipe));
	ListCell *cell;

	recipe->object = *whole;
	recipe->identity = tippy_object_identity(whole);
	recipe->description = psprintf("%s %s", getObjectTypeDescription(whole, false), recipe->identity);
	recipe->owner = owner_matters(whole->classId) ? GetUserNameFromId(tippy_object_owner(whole), false) : "";

	foreach (cell, tippy_sql_rows(steps_query(whole->classId), whole->objectId, NULL))
	{
		TippyStep *step = palloc(sizeof(TippyStep));

		step->phase = pg_strtoint32(linitial((List *) lfirst(cell)));
		step->sql = lsecond((List *) lfirst(cell));
		recipe->steps = lappend(recipe->steps, step);
	}
	return recipe;
}

/*
 * What must be the same on all nodes.  An object other than a table may have
 * existed on a node before it was shared, with privileges of its own there.
 */
char *
tippy_recipe_text(const TippyRecipe *recipe)
{
	TippyPhase last = recipe->object.classId == RelationRelationId ? TIPPY_PHASE_TRIMMINGS : TIPPY_PHASE_PARTS;
	StringInfoData text;
	ListCell *cell;

	initStringInfo(&text);
	foreach (cell, recipe->steps)
	{
		const TippyStep *step = lfirst(cell);

		if (step->phase <= last)
			appendStringInfo(&text, "%s\n", step->sql);
	}
	if (owner_matters(recipe->object.classId))
		appendStringInfo(&text, "ALTER %s OWNER TO %s\n", recipe->description, quote_identifier(recipe->owner));
	return text.data;
}

/* The first line of "text" that is not as in "other". */
char *
tippy_first_difference(const char *text, const char *other)
{
	const char *line = text;

	for (; *text != '\0' && *text == *other; text++, other++)
		if (*text == '\n')
			line = text + 1;
	return *line == '\0' ? "nothing" : pnstrdup(line, strcspn(line, "\n"));
}

/* Append what "object", which is "whole" or a part of it, and its own parts need. */
static List *
add_needs(List *needs, ObjectAddress *whole, const ObjectAddress *object, bool can_wait)
{
	ListCell *cell;

	foreach (cell, tippy_dependencies(object))
	{
		Form_pg_depend dependency = lfirst(cell);
		Need *need;

		if (dependency->deptype != DEPENDENCY_NORMAL)
			continue;
		need = palloc(sizeof(Need));
		need->whole = tippy_whole_of(dependency->refclassid, dependency->refobjid);
		need->user = whole;
		need->can_wait = can_wait;

		/* A sequence is refused as such, not as a part of the table that owns it. */
		if (dependency->refclassid == RelationRelationId && get_rel_relkind(dependency->refobjid) == RELKIND_SEQUENCE)
			need->whole = tippy_object(RelationRelationId, dependency->refobjid);
		needs = lappend(needs, need);
	}

	foreach (cell, tippy_dependents(object))
	{
		Form_pg_depend dependency = lfirst(cell);
		bool loose = whole->classId == RelationRelationId && dependency->deptype == DEPENDENCY_AUTO;

		if (tippy_is_part(dependency))
			needs = add_needs(needs, whole, tippy_object(dependency->classid, dependency->objid), can_wait || loose);
	}
	return needs;
}

static bool
can_be_sent(const ObjectAddress *whole)
{
	switch (whole->classId)
	{
		case RelationRelationId:
			return tippy_table_is_shared(whole->objectId);
		case TypeRelationId:
			return strchr("ecd", get_typtype(whole->objectId)) != NULL;
		case ProcedureRelationId:
			return get_func_prokind(whole->objectId) != PROKIND_AGGREGATE;
		default:
			return whole->classId == NamespaceRelationId;
	}
}

static Oid
schema_of(const ObjectAddress *object)
{
	if (!is_objectclass_supported(object->classId) || get_object_catcache_oid(object->classId) < 0)
		return InvalidOid;
	return get_object_namespace(object);
}

/* The object to send for a need: itself, its extension, or NULL if every server has it. */
static ObjectAddress *
supplier_of(const Need *need)
{
	ObjectAddress *whole = need->whole;
	bool is_relation = whole->classId == RelationRelationId;
	const char *cure = "Put it in an extension, and create that on every node.";
	Oid extension;

	if (whole->objectId < FirstNormalObjectId &&
		!(whole->classId == NamespaceRelationId && whole->objectId == PG_PUBLIC_NAMESPACE))
		return NULL;

	extension = getExtensionOfObject(whole->classId, whole->objectId);
	if (is_relation && get_rel_relkind(whole->objectId) == RELKIND_SEQUENCE)
		cure = "Each node would count by itself. Use a column of type tippy.key with DEFAULT tippy.next_key().";
	else if (OidIsValid(extension))
		return extension != get_extension_oid("tippy", false) ? tippy_object(ExtensionRelationId, extension) : NULL;
	else if (isAnyTempNamespace(whole->classId == NamespaceRelationId ? whole->objectId : schema_of(whole)))
		cure = "Use an object that is not temporary.";
	else if (can_be_sent(whole))
		return whole;
	else if (is_relation)
		cure = "Refer to a tippy table instead.";

	ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("cannot share %s with other nodes, because it depends on %s",
						   getObjectDescription(need->user, false), getObjectDescription(whole, false)),
					errhint("%s", cure)));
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
	ObjectAddress *supplier = supplier_of(need);

	if (supplier != NULL && !(search->skip_shared && tippy_object_is_shared(supplier)))
		visit(search, supplier, true);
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
		/* Nobody may change an object on this node alone while it is becoming shared. */
		if (!tippy_object_is_shared(whole))
			LockDatabaseObject(whole->classId, whole->objectId, 0, ShareLock);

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
	}
	if (!send)
		return;

	recipe = tippy_recipe(whole);
	foreach (cell, schemas)
		recipe->schemas = lappend(recipe->schemas, get_namespace_name(lfirst_oid(cell)));
	search->script = lappend(search->script, recipe);
}

/* A script for some wholes and their needs, less what the reader has.  Raises if anything cannot be sent. */
List *
tippy_script_for(List *wholes, TippyReaderHas has)
{
	Search search = {.seen = tippy_object_set(), .skip_shared = has != TIPPY_HAS_NOTHING};
	ListCell *cell;

	foreach (cell, wholes)
		visit(&search, lfirst(cell), has != TIPPY_HAS_ALL_SHARED);
	for (int i = 0; i < list_length(search.waiting); i++)
		visit_need(&search, list_nth(search.waiting, i));
	hash_destroy(search.seen);
	return search.script;
}

/* Count a script's objects as shared on the node that wrote it. */
void
tippy_script_register(List *script)
{
	ListCell *cell;

	foreach (cell, script)
	{
		const ObjectAddress *object = &((TippyRecipe *) lfirst(cell))->object;

		if (object->classId != RelationRelationId && object->classId != ExtensionRelationId)
			tippy_register_object(object, false);
	}
}

/* strings := count:int32 string... */
static void
put_strings(StringInfo out, List *strings)
{
	ListCell *cell;

	pq_sendint32(out, list_length(strings));
	foreach (cell, strings)
		tippy_wire_put_string(out, lfirst(cell));
}

static List *
get_strings(StringInfo in)
{
	List *strings = NIL;

	for (uint32 count = pq_getmsgint(in, 4); count > 0; count--)
		strings = lappend(strings, pstrdup(tippy_wire_get_string(in)));
	return strings;
}

/*
 * script := count:int32 recipe...
 * recipe := catalog:int32 identity description owner schemas:strings count:int32 step...
 * step   := phase:int8 sql
 *
 * The OID of a system catalog is the same on every server.
 */
void
tippy_script_put(StringInfo out, List *script)
{
	ListCell *cell;

	pq_sendint32(out, list_length(script));
	foreach (cell, script)
	{
		const TippyRecipe *recipe = lfirst(cell);
		ListCell *step_cell;

		pq_sendint32(out, recipe->object.classId);
		tippy_wire_put_string(out, recipe->identity);
		tippy_wire_put_string(out, recipe->description);
		tippy_wire_put_string(out, recipe->owner);
		put_strings(out, recipe->schemas);
		pq_sendint32(out, list_length(recipe->steps));
		foreach (step_cell, recipe->steps)
		{
			const TippyStep *step = lfirst(step_cell);

			pq_sendbyte(out, step->phase);
			tippy_wire_put_string(out, step->sql);
		}
	}
}

/* The result points into "in". */
List *
tippy_script_get(StringInfo in)
{
	List *script = NIL;

	for (uint32 recipes = pq_getmsgint(in, 4); recipes > 0; recipes--)
	{
		TippyRecipe *recipe = palloc0(sizeof(TippyRecipe));

		recipe->object.classId = pq_getmsgint(in, 4);
		recipe->identity = tippy_wire_get_string(in);
		recipe->description = tippy_wire_get_string(in);
		recipe->owner = tippy_wire_get_string(in);
		recipe->schemas = get_strings(in);
		for (uint32 steps = pq_getmsgint(in, 4); steps > 0; steps--)
		{
			TippyStep *step = palloc(sizeof(TippyStep));

			step->phase = pq_getmsgbyte(in);
			step->sql = tippy_wire_get_string(in);
			recipe->steps = lappend(recipe->steps, step);
		}
		script = lappend(script, recipe);
	}
	return script;
}
