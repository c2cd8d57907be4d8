/*
 * registry.c
 *	  The relation tippy.key_sources, and each backend's cache of it.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "common/bookkeeping.h"
#include "common/compat.h"
#include "keys/registry.h"

enum
{
	COLUMN_RELID,
	COLUMN_HOME,
	COLUMN_TOKEN,
	COLUMN_INCREMENT,
	COLUMN_UNHOMED, /* an array of TippyRange, as bytea */
	COLUMNS
};

typedef struct Cached
{
	Oid relid;
	bool valid;
	TippyKeySource *source;
} Cached;

static HTAB *cache;
static uint64 invalidations;
static object_access_hook_type next_access_hook;

static TippyKeySource *
deform(Relation registry, HeapTuple tuple)
{
	TippyKeySource *source = palloc0(sizeof(TippyKeySource));
	Datum values[COLUMNS];
	bool nulls[COLUMNS];
	bytea *unhomed;

	heap_deform_tuple(tuple, RelationGetDescr(registry), values, nulls);
	unhomed = DatumGetByteaPP(values[COLUMN_UNHOMED]);
	source->relid = DatumGetObjectId(values[COLUMN_RELID]);
	source->column = DatumGetInt16(values[COLUMN_HOME]);
	source->token = DatumGetInt64(values[COLUMN_TOKEN]);
	source->increment = DatumGetInt64(values[COLUMN_INCREMENT]);
	source->unhomed.count = (int) Min(VARSIZE_ANY_EXHDR(unhomed) / sizeof(TippyRange), TIPPY_MAX_RANGES);
	memcpy(source->unhomed.ranges, VARDATA_ANY(unhomed), source->unhomed.count * sizeof(TippyRange));
	return source;
}

/* Read, and perhaps remove, one relation's entry; or all for InvalidOid.  This sees them as a catalog is seen. */
static List *
visit(Oid relid, bool remove)
{
	Oid index = tippy_own_relid("key_sources_index");
	LOCKMODE mode = remove ? RowExclusiveLock : AccessShareLock;
	List *sources = NIL;
	Relation registry;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	if (!OidIsValid(index) || (registry = try_table_open(tippy_own_relid("key_sources"), mode)) == NULL)
		return NIL;
	ScanKeyInit(&key, 1, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(relid));
	scan = systable_beginscan(registry, index, true, NULL, OidIsValid(relid) ? 1 : 0, &key);
	while ((tuple = systable_getnext(scan)) != NULL)
	{
		sources = lappend(sources, deform(registry, tuple));
		if (remove)
			CatalogTupleDelete(registry, &tuple->t_self);
	}
	systable_endscan(scan);
	table_close(registry, remove && sources != NIL ? NoLock : mode);
	return sources;
}

List *
tippy_sources(void)
{
	return visit(InvalidOid, false);
}

static void
invalidate(Datum arg, Oid relid)
{
	HASH_SEQ_STATUS status;
	Cached *cached;

	invalidations++;
	if (OidIsValid(relid))
	{
		if ((cached = hash_search(cache, &relid, HASH_FIND, NULL)) != NULL)
			cached->valid = false;
		return;
	}
	hash_seq_init(&status, cache);
	while ((cached = hash_seq_search(&status)) != NULL)
		cached->valid = false;
}

const TippyKeySource *
tippy_source_of(Oid relid)
{
	Cached *cached;
	bool found;

	if (cache == NULL)
	{
		cache = hash_create("tippy key sources", 64, &(HASHCTL){.keysize = sizeof(Oid), .entrysize = sizeof(Cached)},
							HASH_ELEM | HASH_BLOBS);
		CacheRegisterRelcacheCallback(invalidate, 0);
	}
	cached = hash_search(cache, &relid, HASH_ENTER, &found);
	if (!found)
		*cached = (Cached){relid};

	while (unlikely(!cached->valid) && OidIsValid(relid))
	{
		uint64 seen = invalidations;
		List *sources = visit(relid, false);

		if (sources != NIL && cached->source == NULL)
			cached->source = MemoryContextAlloc(TopMemoryContext, sizeof(TippyKeySource));
		if (cached->source != NULL)
			*cached->source = sources != NIL ? *(TippyKeySource *) linitial(sources) : (TippyKeySource){0};
		cached->valid = invalidations == seen;
		list_free_deep(sources);
	}
	return cached->source != NULL && cached->source->token != 0 ? cached->source : NULL;
}

void
tippy_source_remove(Oid relid)
{
	if (visit(relid, true) == NIL)
		return;
	CacheInvalidateRelcacheByRelid(relid);
	CommandCounterIncrement();
}

void
tippy_source_put(const TippyKeySource *source)
{
	Relation registry = table_open(tippy_own_relid("key_sources"), RowExclusiveLock);
	Datum values[COLUMNS] = {
		[COLUMN_RELID] = ObjectIdGetDatum(source->relid),
		[COLUMN_HOME] = Int16GetDatum(source->column),
		[COLUMN_TOKEN] = Int64GetDatum(source->token),
		[COLUMN_INCREMENT] = Int64GetDatum(source->increment),
		[COLUMN_UNHOMED] = PointerGetDatum(cstring_to_text_with_len((const char *) source->unhomed.ranges,
																	source->unhomed.count * (int) sizeof(TippyRange))),
	};
	bool nulls[COLUMNS] = {0};

	visit(source->relid, true);
	CatalogTupleInsert(registry, heap_form_tuple(RelationGetDescr(registry), values, nulls));
	table_close(registry, NoLock);
	CacheInvalidateRelcacheByRelid(source->relid);
	CommandCounterIncrement();
}

static void
on_object_access(ObjectAccessType access, Oid classid, Oid objid, int subid, void *argument)
{
	if (next_access_hook)
		next_access_hook(access, classid, objid, subid, argument);

	if (access == OAT_DROP && classid == RelationRelationId && subid == 0 && tippy_in_cluster())
	{
		char kind = get_rel_relkind(objid);

		if (kind == RELKIND_RELATION || kind == RELKIND_SEQUENCE)
			visit(objid, true);
	}
}

void
tippy_registry_init(void)
{
	next_access_hook = object_access_hook;
	object_access_hook = on_object_access;
}
