/*
 * discard.c
 *	  Drop a returning node's outdated copy of the shared schema.
 *
 * The node's own views over shared relations go too, as they would have with a
 * DROP ... CASCADE from another node.  A type, function or schema that its own
 * objects use stays, and must then equal the cluster's.  Anything else of its own
 * that rests on a shared relation makes this fail.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_class.h"
#include "catalog/pg_namespace.h"

#include "ddl/internal.h"

/* The wholes that depend on an object or on its parts, that object's own whole among them. */
static List *
add_users(List *users, const ObjectAddress *object)
{
	ListCell *cell;

	foreach (cell, tippy_dependents(object))
	{
		Form_pg_depend dependency = lfirst(cell);

		if (tippy_is_part(dependency))
			users = add_users(users, tippy_object(dependency->classid, dependency->objid));
		else if (dependency->deptype == DEPENDENCY_NORMAL)
			users = tippy_objects_add(users, tippy_whole_of(dependency->classid, dependency->objid));
	}
	return users;
}

static List *
add_own_views(List *doomed, HTAB *is_doomed)
{
	for (int i = 0; i < list_length(doomed); i++)
	{
		const ObjectAddress *whole = list_nth(doomed, i);
		ListCell *cell;

		foreach (cell, whole->classId == RelationRelationId ? add_users(NIL, whole) : NIL)
		{
			ObjectAddress *user = lfirst(cell);

			if (!tippy_is_view(user) || !tippy_object_set_add(is_doomed, user))
				continue;
			ereport(WARNING, (errmsg("dropping view %s, since the tables that it uses are made anew",
									 tippy_qualified_name(user->objectId)),
							  errdetail_internal("%s", tippy_recipe_text(tippy_recipe(user)))));
			doomed = lappend(doomed, user);
		}
	}
	return doomed;
}

static bool
must_stay(const ObjectAddress *whole, HTAB *is_doomed)
{
	ListCell *cell;

	if (whole->classId == RelationRelationId)
		return false;
	if (whole->classId == NamespaceRelationId && whole->objectId == PG_PUBLIC_NAMESPACE)
		return true;
	foreach (cell, add_users(NIL, whole))
		if (hash_search(is_doomed, lfirst(cell), HASH_FIND, NULL) == NULL)
			return true;
	return false;
}

/* "shared" lists all shared objects.  Afterwards none is. */
void
tippy_discard_schema(List *shared)
{
	HTAB *is_doomed = tippy_object_set();
	List *doomed = NIL;
	int count;
	ListCell *cell;

	foreach (cell, shared)
		if (tippy_object_set_add(is_doomed, lfirst(cell)))
			doomed = lappend(doomed, lfirst(cell));
	doomed = add_own_views(doomed, is_doomed);

	do
	{
		count = list_length(doomed);
		foreach (cell, doomed)
			if (must_stay(lfirst(cell), is_doomed))
			{
				hash_search(is_doomed, lfirst(cell), HASH_REMOVE, NULL);
				doomed = foreach_delete_current(doomed, cell);
			}
	} while (list_length(doomed) < count);

	foreach (cell, shared)
		tippy_forget_object(lfirst(cell));
	CommandCounterIncrement();
	tippy_drop_unwatched(doomed);
	hash_destroy(is_doomed);
}
