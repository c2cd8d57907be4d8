/*
 * discard.c
 *	  Drop a returning node's outdated copy of the shared schema.
 *
 * The node's own views and functions that rest on shared relations go too, as they
 * would have with a DROP ... CASCADE from another node.  Its publications and
 * extended statistics are given the new tables.  A type, function or schema that its
 * own objects use stays, and must then equal the cluster's.  A table of its own that
 * rests on a shared relation makes this fail.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_class.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"
#include "miscadmin.h"
#include "utils/resowner.h"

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
add_own_users(List *doomed, HTAB *is_doomed)
{
	int shared = list_length(doomed);

	for (int i = 0; i < list_length(doomed); i++)
	{
		const ObjectAddress *whole = list_nth(doomed, i);
		ListCell *cell;

		foreach (cell, whole->classId == RelationRelationId || i >= shared ? add_users(NIL, whole) : NIL)
		{
			ObjectAddress *user = lfirst(cell);

			if (!(tippy_is_view(user) || user->classId == ProcedureRelationId) ||
				!tippy_object_set_add(is_doomed, user))
				continue;
			ereport(WARNING, (errmsg("dropping %s, since the tables that it uses are made anew",
									 tippy_recipe(user)->description),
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

/* "shared" lists all shared objects.  Afterwards none is.  Pass the result to tippy_restore_own() after the copy. */
List *
tippy_discard_schema(List *shared)
{
	HTAB *is_doomed = tippy_object_set();
	List *doomed = NIL;
	List *own = tippy_sql_rows("SELECT tippy.describe_own_uses()", InvalidOid, NULL);
	int count;
	ListCell *cell;

	foreach (cell, shared)
		if (tippy_object_set_add(is_doomed, lfirst(cell)))
			doomed = lappend(doomed, lfirst(cell));
	doomed = add_own_users(doomed, is_doomed);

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
	return own;
}

/* A statement may no longer fit the tables, which must not keep the node out. */
static void
try_to_run(const char *sql)
{
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;

	BeginInternalSubTransaction(NULL);
	PG_TRY();
	{
		TippyRoleScope scope;

		tippy_sql_begin(&scope, GetUserId());
		tippy_sql_run(sql);
		tippy_scope_end(&scope);
		ReleaseCurrentSubTransaction();
	}
	PG_CATCH();
	{
		ErrorData *error;

		MemoryContextSwitchTo(context);
		error = CopyErrorData();
		FlushErrorState();
		RollbackAndReleaseCurrentSubTransaction();
		if (error->sqlerrcode != ERRCODE_DUPLICATE_OBJECT)
			ereport(WARNING, (errmsg("could not repeat \"%s\" on the new tables: %s", sql, error->message)));
	}
	PG_END_TRY();
	MemoryContextSwitchTo(context);
	CurrentResourceOwner = owner;
}

void
tippy_restore_own(List *statements)
{
	ListCell *cell;

	foreach (cell, statements)
		try_to_run(linitial((List *) lfirst(cell)));
}
