/*
 * handler.c
 *	  The access method's routine, and its callbacks for whole relations.
 *
 * The routine starts as a copy of heap's.  What concerns only pages, TIDs and
 * visibility is left as it is, since stubs are heap tuples.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_database.h"
#include "catalog/pg_tablespace.h"
#include "catalog/pg_type.h"
#include "commands/vacuum.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/autovacuum.h"
#include "storage/bufmgr.h"
#include "utils/fmgrprotos.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "am/internal.h"

static TableAmRoutine routine;
static object_access_hook_type next_object_access_hook;

const TippyPlacement *tippy_placement;

TableAmRoutine *
tippy_am_routine(void)
{
	return &routine;
}

bool
tippy_is_tippy_table(Relation rel)
{
	return rel->rd_tableam == &routine && rel->rd_rel->relkind != RELKIND_TOASTVALUE;
}

static AttrNumber
find_home_column(Relation rel)
{
	Oid key_type = GetSysCacheOid2(TYPENAMENSP, Anum_pg_type_oid, CStringGetDatum("key"),
								   ObjectIdGetDatum(get_namespace_oid("tippy", true)));
	TupleDesc desc = RelationGetDescr(rel);

	/* A dropped column has no type. */
	for (int i = 0; OidIsValid(key_type) && i < desc->natts; i++)
		if (TupleDescAttr(desc, i)->atttypid == key_type)
			return TupleDescAttr(desc, i)->attnum;
	return InvalidAttrNumber;
}

AttrNumber
tippy_home_column(Relation rel)
{
	AttrNumber column;

	if (rel->rd_tableam != &routine)
		return find_home_column(rel);
	if (rel->rd_amcache != NULL)
		return *(AttrNumber *) rel->rd_amcache;

	column = find_home_column(rel);
	rel->rd_amcache = MemoryContextAlloc(CacheMemoryContext, sizeof(AttrNumber));
	*(AttrNumber *) rel->rd_amcache = column;
	return column;
}

static const TupleTableSlotOps *
slot_callbacks(Relation rel)
{
	return &TippySlotOps;
}

/* A TOAST relation has no values of its own: large columns are in their table's space. */
static bool
has_space(Relation rel)
{
	return rel->rd_rel->relkind != RELKIND_TOASTVALUE;
}

static void
set_new_file(Relation rel, const RelFileLocator *file, char persistence, TransactionId *freeze_xid,
			 MultiXactId *min_multi)
{
	tippy_store_check_upgrade();
	if (has_space(rel))
		tippy_space_check_new(rel, file);
	tippy_heap->relation_set_new_filelocator(rel, file, persistence, freeze_xid, min_multi);
}

/* ON COMMIT DELETE ROWS calls this at every commit, and autovacuum never visits such a table. */
static void
truncate_in_place(Relation rel)
{
	bool had_rows = RelationGetNumberOfBlocks(rel) > 0;

	tippy_heap->relation_nontransactional_truncate(rel);
	if (had_rows)
		tippy_store_delete_space(tippy_space_of(rel), tippy_clock_next());
}

/* If not, the count of dead rows may have been lost in a crash. */
static bool
was_autovacuumed(Relation rel)
{
	return DatumGetInt64(DirectFunctionCall1(pg_stat_get_autovacuum_count, ObjectIdGetDatum(RelationGetRelid(rel)))) >
		   0;
}

/* Heap's part comes first and stands even if ours is canceled, so a sweep never delays freezing. */
static void
vacuum_table(Relation rel, struct VacuumParams *params, BufferAccessStrategy strategy)
{
	PgStat_StatTabEntry *statistics = pgstat_fetch_stat_tabentry(RelationGetRelid(rel));
	int64 dead = statistics != NULL ? tippy_stat_dead_tuples(statistics) : 0;
	bool clean = AmAutoVacuumWorkerProcess() && dead == 0 && was_autovacuumed(rel);
	uint64 removed;

	tippy_heap->relation_vacuum(rel, params, strategy);

	/* A sweep reads all values, which the vacuums of a table that only grows can be spared. */
	if (!has_space(rel) || clean)
		return;

	/* Heap has reported the dead rows as gone.  If the sweep is canceled, they count again. */
	*tippy_pending_dead_rows(rel) += dead;
	removed = tippy_sweep(rel, strategy, false);
	*tippy_pending_dead_rows(rel) -= dead;
	ereport(
		(params->options & VACOPT_VERBOSE) ? INFO : DEBUG2,
		(errmsg("table \"%s\": removed " UINT64_FORMAT " values from LevelDB", RelationGetRelationName(rel), removed)));
}

PG_FUNCTION_INFO_V1(tippy_handler);

Datum
tippy_handler(PG_FUNCTION_ARGS)
{
	PG_RETURN_POINTER(&routine);
}

static void
watch_objects(ObjectAccessType access, Oid class, Oid object, int subid, void *arg)
{
	if (next_object_access_hook != NULL)
		next_object_access_hook(access, class, object, subid, arg);

	if (access == OAT_POST_CREATE && class == RelationRelationId && subid == 0)
		tippy_rewrite_note_table(object);
	else if (access == OAT_POST_CREATE && class == DatabaseRelationId)
		tippy_space_clone_database(object);
	else if (access == OAT_DROP && class == TableSpaceRelationId)
	{
		/* Afterwards, the janitor could not tell it from one that is not mounted. */
		tippy_janitor_sweep();
	}
}

void
tippy_am_init(void)
{
	tippy_heap = GetHeapamTableAmRoutine();
	routine = *tippy_heap;
	routine.slot_callbacks = slot_callbacks;
	routine.relation_set_new_filelocator = set_new_file;
	routine.relation_nontransactional_truncate = truncate_in_place;
	routine.relation_copy_data = tippy_copy_to_file;
	routine.relation_vacuum = vacuum_table;
	routine.relation_fetch_toast_slice = tippy_fetch_toast_slice;
	tippy_scan_callbacks(&routine);
	tippy_modify_callbacks(&routine);
	tippy_build_callbacks(&routine);
	tippy_rewrite_init(&routine);
	tippy_plans_init(&routine);

	tippy_flight_init();
	tippy_handle_init();
	tippy_debt_init();
	tippy_decode_init();
	tippy_janitor_init();

	next_object_access_hook = object_access_hook;
	object_access_hook = watch_objects;
}
