/*
 * script.c
 *	  Describe shared objects for another node.
 *
 * A script is a List of recipes, each after those that its first phase needs.
 * It is written from the catalogs, so it holds the names that PostgreSQL chose
 * and does not depend on the statements or settings that made the objects.
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"

#include "common/wire.h"
#include "ddl/internal.h"

#define STEPS_OF(function) \
	"SELECT phase, statement FROM tippy." function "($1) WHERE statement IS NOT NULL " \
	"ORDER BY phase, rank, statement COLLATE \"C\""

static const char *
steps_query(Oid classid)
{
	switch (classid)
	{
		case RelationRelationId:
			return STEPS_OF("describe_relation");
		case TypeRelationId:
			return STEPS_OF("describe_type");
		case ProcedureRelationId:
			return STEPS_OF("describe_function");
		case CollationRelationId:
			return STEPS_OF("describe_collation");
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

/* Has a table's owner the rights of the owners of its parents, and of the tables that it refers to? */
static bool
owner_may_link(const ObjectAddress *table)
{
	ListCell *cell;

	foreach (cell, tippy_sql_oids("SELECT relowner FROM pg_class WHERE oid = ANY (ARRAY("
								  "SELECT inhparent FROM pg_inherits WHERE inhrelid = $1 UNION "
								  "SELECT tgconstrrelid FROM pg_trigger WHERE tgrelid = $1 UNION "
								  "SELECT confrelid FROM pg_constraint WHERE conrelid = $1))",
								  table->objectId, NULL))
		if (!has_privs_of_role(tippy_object_owner(table), lfirst_oid(cell)))
			return false;
	return true;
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
		if (step->phase == TIPPY_SCRIPT_KEYS || step->phase == TIPPY_SCRIPT_LINKS)
			recipe->owner_links = true;
	}
	recipe->owner_links = recipe->owner_links && owner_may_link(whole);
	return recipe;
}

/*
 * What must be the same on all nodes.  An object other than a relation may have
 * existed on a node before it was shared, with privileges of its own there.
 */
char *
tippy_recipe_text(const TippyRecipe *recipe)
{
	TippyScriptPhase last = recipe->object.classId == RelationRelationId ? TIPPY_SCRIPT_TRIMMINGS : TIPPY_SCRIPT_PARTS;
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

/*
 * An expression that is printed and parsed again can gain or lose parentheses,
 * and a cast of an array of varchar moves to its elements.  So a node that was
 * sent a definition may print it otherwise than the node that parsed the original.
 */
static const char *
skip_noise(const char *text)
{
	for (;;)
	{
		if (*text == '(' || *text == ')')
			text++;
		else if (strncmp(text, "::text[]", strlen("::text[]")) == 0)
			text += strlen("::text[]");
		else if (strncmp(text, "::text", strlen("::text")) == 0)
			text += strlen("::text");
		else
			return text;
	}
}

/* The first line of "text" that differs from "other" by more than noise, or NULL. */
static const char *
differing_line(const char *text, const char *other)
{
	const char *line = text;

	for (; *(text = skip_noise(text)) == *(other = skip_noise(other)); text++, other++)
	{
		if (*text == '\0')
			return NULL;
		if (*text == '\n')
			line = text + 1;
	}
	return line;
}

bool
tippy_texts_agree(const char *text, const char *other)
{
	return differing_line(text, other) == NULL;
}

/* For messages about texts that are not the same. */
char *
tippy_first_difference(const char *text, const char *other)
{
	const char *line = differing_line(text, other);

	if (line == NULL)
		return pstrdup(text);
	return *line == '\0' ? "nothing" : pnstrdup(line, strcspn(line, "\n"));
}

/* Count a script's objects as shared on the node that wrote it, and check that its tables may be. */
void
tippy_script_register(List *script)
{
	ListCell *cell;

	foreach (cell, script)
	{
		const ObjectAddress *object = &((TippyRecipe *) lfirst(cell))->object;

		if (object->classId != ExtensionRelationId && !tippy_object_is_shared(object))
			tippy_register_object(object, false);
	}
	foreach (cell, script)
	{
		const ObjectAddress *object = &((TippyRecipe *) lfirst(cell))->object;

		if (object->classId == RelationRelationId)
			tippy_check_table(object->objectId);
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
 * recipe := catalog:int32 identity description owner owner_links:int8 schemas:strings count:int32 step...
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
		pq_sendbyte(out, recipe->owner_links);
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
		recipe->owner_links = pq_getmsgbyte(in);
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
