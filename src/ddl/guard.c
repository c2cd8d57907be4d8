/*
 * guard.c
 *	  Watch what a statement really does to shared objects.
 *
 * classify.c judges a statement by its names, but a statement can reach
 * further: by cascading, or from within another.  The object access hook sees
 * each object that is created, changed or dropped.  Unless every node is doing
 * the same, it refuses those that are shared, so nodes cannot drift apart.
 *
 * A new object is not yet visible when the hook runs, so it is only noted, and
 * judged when its statement ends, or at the latest before the commit.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_attrdef.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_index.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_largeobject.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "commands/extension.h"
#include "storage/lmgr.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "am/am.h"
#include "common/watch.h"
#include "ddl/internal.h"
#include "route/xact/call.h"

typedef enum Event
{
	EVENT_CREATE,
	EVENT_CHANGE,
	EVENT_REWRITE,
	EVENT_DROP /* of a shared whole */
} Event;

typedef struct Note
{
	Event event;
	ObjectAddress object;
	char *identity; /* if it was dropped */
} Note;

static ProcessUtility_hook_type next_utility_hook;
static object_access_hook_type next_access_hook;

static TippyWatchMode mode = TIPPY_WATCH_REFUSE;

/* Of all statements that are running, innermost last; in TopTransactionContext. */
static List *notes;
static TippyWatch watch;

static void
refuse_local_change(const ObjectAddress *whole)
{
	ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("cannot create or change %s on one node of a cluster", getObjectDescription(whole, false)),
					errdetail("It is shared by all nodes, and this statement cannot run on all of them."),
					errhint("Use a CREATE TABLE, ALTER or DROP statement of its own that names it.")));
}

static void
take_note(Event event, Oid classid, Oid objid)
{
	MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);
	Note *note = palloc(sizeof(Note));

	note->event = event;
	ObjectAddressSet(note->object, classid, objid);
	note->identity = event == EVENT_DROP ? tippy_object_identity(&note->object) : NULL;
	tippy_watch_arm(watch);
	notes = lappend(notes, note);
	MemoryContextSwitchTo(caller);
}

/* A partitioned table may be about to become shared. */
static bool
keeps_rows_here(Oid relid)
{
	return !tippy_table_is_shared(relid) &&
		   (mode != TIPPY_WATCH_COLLECT || get_rel_relkind(relid) != RELKIND_PARTITIONED_TABLE);
}

/* Refuse a foreign key with just one shared end before it is validated. */
static void
check_new_constraint(Oid oid)
{
	Relation catalog = table_open(ConstraintRelationId, AccessShareLock);
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_pg_constraint_oid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(oid));
	scan = systable_beginscan(catalog, ConstraintOidIndexId, true, SnapshotSelf, 1, &key);
	while ((tuple = systable_getnext(scan)) != NULL)
	{
		Form_pg_constraint constraint = (Form_pg_constraint) GETSTRUCT(tuple);

		if (constraint->contype == CONSTRAINT_FOREIGN &&
			(tippy_table_is_shared(constraint->conrelid) || tippy_table_is_shared(constraint->confrelid)) &&
			(keeps_rows_here(constraint->conrelid) || keeps_rows_here(constraint->confrelid)))
			tippy_refuse("foreign keys from or to a table that is on one node only",
						 "Create that table USING tippy, or convert it with SET ACCESS METHOD tippy.");
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
}

static void
note_new_relation(Oid relid)
{
	Relation rel = RelationIdGetRelation(relid);
	Oid rewritten = rel->rd_rel->relrewrite;

	/* Its creator would take it for shared. */
	if (tippy_is_tippy_table(rel) && !tippy_class_can_replicate(rel->rd_rel) && !RelationUsesLocalBuffers(rel) &&
		!OidIsValid(rewritten))
		tippy_refuse("this way to create an unlogged table or a materialized view", "Use a statement of its own.");
	RelationClose(rel);

	/* A rewrite begins by creating the table that is to take the rows. */
	if (tippy_table_is_shared(rewritten))
		take_note(EVENT_REWRITE, RelationRelationId, rewritten);
}

static void
note_change(Oid classid, Oid objid, int subid, bool created)
{
	if (created && classid == ConstraintRelationId)
		check_new_constraint(objid);
	if (created && classid == RelationRelationId && subid == 0)
		note_new_relation(objid);

	/* A new default is reported by the OID of its table. */
	if (classid == AttrDefaultRelationId || classid == IndexRelationId)
		take_note(EVENT_CHANGE, RelationRelationId, objid);
	else if (classid != LargeObjectRelationId)
		take_note(created && subid == 0 ? EVENT_CREATE : EVENT_CHANGE, classid, objid);
}

/* A user who drops something on one node has not seen the other nodes' own tables. */
static void
check_cascade_on_peer(Oid relid, int column)
{
	char kind = get_rel_relkind(relid);
	ObjectAddress object;

	if (kind != RELKIND_RELATION && kind != RELKIND_PARTITIONED_TABLE)
		return;
	ObjectAddressSubSet(object, RelationRelationId, relid, column);
	ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("cannot drop %s from another node", getObjectDescription(&object, false)),
					errdetail("The table is not shared, and holds the only copy of its rows."),
					errhint("Drop it on its own node first.")));
}

static void
note_drop(Oid classid, Oid objid, int subid, int flags)
{
	ObjectAddress *whole = tippy_whole_of(classid, objid);

	if (!tippy_object_is_shared(whole))
	{
		if (mode == TIPPY_WATCH_COLLECT && classid == RelationRelationId && tippy_serving_peer() &&
			(flags & PERFORM_DELETION_INTERNAL) == 0)
			check_cascade_on_peer(objid, subid);
	}
	else if (mode == TIPPY_WATCH_REFUSE)
		refuse_local_change(whole);
	else if (whole->classId == classid && whole->objectId == objid && subid == 0)
	{
		take_note(EVENT_DROP, classid, objid);
		tippy_forget_object(whole);
	}
	else
		take_note(EVENT_CHANGE, whole->classId, whole->objectId);
}

static void
on_object_access(ObjectAccessType access, Oid classid, Oid objid, int subid, void *argument)
{
	if (next_access_hook)
		next_access_hook(access, classid, objid, subid, argument);

	if (access == OAT_NAMESPACE_SEARCH || access == OAT_FUNCTION_EXECUTE || mode == TIPPY_WATCH_IGNORE ||
		!tippy_in_cluster())
		return;

	if (access == OAT_DROP)
		note_drop(classid, objid, subid, ((ObjectAccessDrop *) argument)->dropflags);
	else if (classid == InheritsRelationId)
	{
		take_note(EVENT_CHANGE, RelationRelationId, objid);
		take_note(EVENT_CHANGE, RelationRelationId, ((ObjectAccessPostAlter *) argument)->auxiliary_id);
	}
	else
		note_change(classid, objid, subid, access == OAT_POST_CREATE);
}

/* The index of a TOAST table is not.  A partitioned table holds no keys, and a materialized view all of them. */
static bool
is_unique_index_of(Oid relid, Oid table)
{
	HeapTuple tuple = SearchSysCacheCopy1(INDEXRELID, ObjectIdGetDatum(relid));

	return HeapTupleIsValid(tuple) && ((Form_pg_index) GETSTRUCT(tuple))->indisunique &&
		   ((Form_pg_index) GETSTRUCT(tuple))->indrelid == table && get_rel_relkind(table) == RELKIND_RELATION;
}

/* Is this a whole that becomes shared by being listed? */
static bool
can_be_registered(const ObjectAddress *whole)
{
	char kind = whole->classId == RelationRelationId ? get_rel_relkind(whole->objectId) : '\0';

	return whole->classId == TypeRelationId || whole->classId == CollationRelationId ||
		   whole->classId == ProcedureRelationId || whole->classId == NamespaceRelationId || tippy_is_view(whole) ||
		   kind == RELKIND_SEQUENCE || kind == RELKIND_PARTITIONED_TABLE;
}

static void
report_note(const Note *note, const ObjectAddress *whole, TippyEffects *effects)
{
	const ObjectAddress *object = &note->object;

	effects->touched = tippy_objects_add(effects->touched, whole);
	if (note->event == EVENT_REWRITE)
		effects->rewritten = lappend_oid(effects->rewritten, whole->objectId);
	if (note->event == EVENT_CREATE && object->classId == RelationRelationId &&
		is_unique_index_of(object->objectId, whole->objectId))
		effects->indexes = lappend_oid(effects->indexes, object->objectId);
}

/* Judge the notes from "first" on.  Those about shared objects are refused, unless "collect" is set. */
static void
judge_notes(int first, bool collect, TippyEffects *effects)
{
	ListCell *cell;

	if (first >= list_length(notes))
		return;
	CommandCounterIncrement();

	for_each_from (cell, notes, first)
	{
		const Note *note = lfirst(cell);
		ObjectAddress *whole;
		bool shared;

		if (note->event == EVENT_DROP)
		{
			if (collect)
				effects->dropped = lappend(effects->dropped, note->identity);
			continue;
		}
		whole = tippy_whole_of(note->object.classId, note->object.objectId);

		/* Take turns with a transaction that is making the object shared. */
		if (!creating_extension && can_be_registered(whole))
			LockDatabaseObject(whole->classId, whole->objectId, 0, RowExclusiveLock);

		shared = tippy_object_is_shared(whole);
		if (shared && !collect)
			refuse_local_change(whole);
		if (effects == NULL || !(shared || can_be_registered(whole)))
			continue;

		if (note->event == EVENT_CREATE && whole->classId == RelationRelationId &&
			note->object.classId == RelationRelationId && note->object.objectId == whole->objectId)
			effects->created = tippy_objects_add(effects->created, whole);
		if (shared)
			report_note(note, whole, effects);
		else
			effects->local = tippy_objects_add(effects->local, whole);
	}
}

/* Some statements commit as they go. */
static void
on_transaction_event(XactEvent event)
{
	if ((event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE) && mode != TIPPY_WATCH_IGNORE)
		judge_notes(0, false, NULL);
	notes = NIL;
}

/* "text" may hold several statements. */
const char *
tippy_statement_text(const TippyUtility *utility)
{
	int start = Max(utility->statement->stmt_location, 0);
	int length = utility->statement->stmt_len;

	return length > 0 ? pnstrdup(utility->text + start, length) : utility->text + start;
}

/* Hand a statement to the next hook, or to PostgreSQL. */
void
tippy_run_utility(const TippyUtility *utility)
{
	(next_utility_hook ? next_utility_hook : standard_ProcessUtility)(
		utility->statement, utility->text, utility->read_only_tree, utility->context, utility->params,
		utility->environment, utility->dest, utility->completion);
}

/* The same, under watch.  "effects" is added to, and may be NULL unless the mode is to collect. */
void
tippy_run_watched(const TippyUtility *utility, TippyWatchMode new_mode, TippyEffects *effects)
{
	TippyWatchMode outer_mode = mode;
	int first = list_length(notes);

	Assert(effects != NULL || new_mode != TIPPY_WATCH_COLLECT);
	mode = new_mode;
	PG_TRY();
	{
		tippy_run_utility(utility);
		judge_notes(first, new_mode == TIPPY_WATCH_COLLECT, effects);
	}
	PG_FINALLY();
	{
		mode = outer_mode;
		notes = list_truncate(notes, first);
	}
	PG_END_TRY();
}

/* Drop shared objects on this node alone, unless something else depends on them. */
void
tippy_drop_unwatched(List *objects)
{
	ObjectAddresses *addresses = new_object_addresses();
	TippyWatchMode outer_mode = mode;
	ListCell *cell;

	foreach (cell, objects)
		add_exact_object_address(lfirst(cell), addresses);

	mode = TIPPY_WATCH_IGNORE;
	PG_TRY();
	{
		performMultipleDeletions(addresses, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
	}
	PG_FINALLY();
	{
		mode = outer_mode;
	}
	PG_END_TRY();
}

void
tippy_guard_init(ProcessUtility_hook_type hook)
{
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = hook;
	next_access_hook = object_access_hook;
	object_access_hook = on_object_access;
	tippy_watch_events(&watch, on_transaction_event);
}
