/*
 * functions.c
 *	  The store's SQL functions.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "funcapi.h"
#include "utils/array.h"
#include "utils/uuid.h"

#include "common/identity.h"
#include "store/internal.h"
#include "store/shard.h"

PG_FUNCTION_INFO_V1(tippy_next_key);
PG_FUNCTION_INFO_V1(tippy_flush);
PG_FUNCTION_INFO_V1(tippy_store_stats);

bool (*tippy_key_hook)(TippyKey *key);

Datum
tippy_next_key(PG_FUNCTION_ARGS)
{
	pg_uuid_t *uuid = palloc(sizeof(pg_uuid_t));
	TippyKey key;

	if (tippy_key_hook == NULL || !tippy_key_hook(&key))
	{
		key = tippy_key_make(tippy_my_origin, tippy_clock_next());
		tippy_clock_flush_at_commit();
	}
	memcpy(uuid->data, key.bytes, UUID_LEN);
	PG_RETURN_UUID_P(uuid);
}

Datum
tippy_flush(PG_FUNCTION_ARGS)
{
	tippy_store_flush();
	PG_RETURN_VOID();
}

static Datum
level_array(const TippyEngineStats *stats)
{
	Datum files[TIPPY_ENGINE_LEVELS];

	for (int level = 0; level < TIPPY_ENGINE_LEVELS; level++)
		files[level] = Int32GetDatum((int32) stats->files[level]);
	return PointerGetDatum(construct_array(files, TIPPY_ENGINE_LEVELS, INT4OID, sizeof(int32), true, TYPALIGN_INT));
}

static HeapTuple
stats_row(TupleDesc descriptor, const TippyEngineStats *stats)
{
	uint64 tail = tippy_queue_tail();
	Datum values[] = {
		UInt64GetDatum(tippy_counted(TIPPY_COUNT_HITS)),
		UInt64GetDatum(tippy_counted(TIPPY_COUNT_MISSES)),
		UInt64GetDatum(tippy_counted(TIPPY_COUNT_TABLE_READS)),
		UInt64GetDatum(tippy_channel_calls()),
		UInt64GetDatum(tippy_queue_head() - tail),
		UInt64GetDatum(tippy_queue_stalls()),
		UInt64GetDatum(stats->stalls),
		level_array(stats),
		UInt64GetDatum(stats->disk_bytes),
		UInt64GetDatum(stats->held_bytes),
		UInt64GetDatum(stats->memory_bytes),
		UInt64GetDatum(stats->points),
		UInt64GetDatum(stats->reclaims),
		Int32GetDatum(tippy_status_worker_pid()),
	};
	bool nulls[lengthof(values)] = {0};

	if (descriptor->natts != lengthof(values))
		elog(ERROR, "incorrect number of output arguments");
	return heap_form_tuple(descriptor, values, nulls);
}

Datum
tippy_store_stats(PG_FUNCTION_ARGS)
{
	TippyEngineStats stats;
	TupleDesc descriptor;

	if (get_call_result_type(fcinfo, NULL, &descriptor) != TYPEFUNC_COMPOSITE)
		elog(ERROR, "return type must be a row type");
	memcpy(&stats, tippy_channel_call(&(TippyStoreRequest){TIPPY_OP_STATS})->out.data, sizeof(stats));
	PG_RETURN_DATUM(HeapTupleGetDatum(stats_row(descriptor, &stats)));
}
