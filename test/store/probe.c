/*
 * probe.c
 *	  SQL functions that call the store directly, for tests.
 *
 * A key travels as 49 bytes, its fields big-endian and in order, so that the
 * test's own sorting of those bytes is the order that the store promises.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xloginsert.h"
#include "catalog/pg_type.h"
#include "funcapi.h"
#include "libpq/pqformat.h"
#include "utils/array.h"
#include "utils/builtins.h"

#include "store/shard.h"
#include "store/store.h"

PG_MODULE_MAGIC;

PG_FUNCTION_INFO_V1(probe_put);
PG_FUNCTION_INFO_V1(probe_get);
PG_FUNCTION_INFO_V1(probe_get_many);
PG_FUNCTION_INFO_V1(probe_scan);
PG_FUNCTION_INFO_V1(probe_delete);
PG_FUNCTION_INFO_V1(probe_delete_space);
PG_FUNCTION_INFO_V1(probe_spaces);
PG_FUNCTION_INFO_V1(probe_compact);
PG_FUNCTION_INFO_V1(probe_log_future_record);
PG_FUNCTION_INFO_V1(probe_shards);

static TippyValueKey
read_key(Datum datum)
{
	bytea *bytes = DatumGetByteaPP(datum);
	StringInfoData in = {.data = VARDATA_ANY(bytes), .len = VARSIZE_ANY_EXHDR(bytes)};
	TippyValueKey key;

	key.space.database = pq_getmsgint(&in, 4);
	key.space.storage = pq_getmsgint64(&in);
	key.kind = pq_getmsgbyte(&in);
	pq_copymsgbytes(&in, (char *) key.row.key.bytes, TIPPY_KEY_LEN);
	key.row.serial = pq_getmsgint64(&in);
	key.clock = pq_getmsgint64(&in);
	key.part = pq_getmsgint(&in, 4);
	pq_getmsgend(&in);
	return key;
}

static Datum
write_key(const TippyValueKey *key)
{
	StringInfoData out;

	pq_begintypsend(&out);
	pq_sendint32(&out, key->space.database);
	pq_sendint64(&out, key->space.storage);
	pq_sendbyte(&out, key->kind);
	pq_sendbytes(&out, (const char *) key->row.key.bytes, TIPPY_KEY_LEN);
	pq_sendint64(&out, key->row.serial);
	pq_sendint64(&out, key->clock);
	pq_sendint32(&out, key->part);
	return PointerGetDatum(pq_endtypsend(&out));
}

static Datum *
elements(ArrayType *array, int *count)
{
	Datum *datums;

	deconstruct_array(array, BYTEAOID, -1, false, TYPALIGN_INT, &datums, NULL, count);
	return datums;
}

static TippyValue *
read_keys(ArrayType *array, int *count)
{
	Datum *keys = elements(array, count);
	TippyValue *values = palloc0(*count * sizeof(TippyValue));

	for (int i = 0; i < *count; i++)
		values[i].key = read_key(keys[i]);
	return values;
}

static void
emit(FunctionCallInfo fcinfo, Datum *values, bool *nulls)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;

	tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
}

static void
emit_value(FunctionCallInfo fcinfo, const TippyValue *value)
{
	Datum data = value->data ? PointerGetDatum(cstring_to_text_with_len(value->data, value->length)) : 0;

	emit(fcinfo, (Datum[]){write_key(&value->key), data}, (bool[]){false, value->data == NULL});
}

Datum
probe_put(PG_FUNCTION_ARGS)
{
	int count;
	TippyValue *values = read_keys(PG_GETARG_ARRAYTYPE_P(0), &count);
	Datum *data = elements(PG_GETARG_ARRAYTYPE_P(1), &count);

	for (int i = 0; i < count; i++)
	{
		values[i].data = VARDATA_ANY(DatumGetPointer(data[i]));
		values[i].length = VARSIZE_ANY_EXHDR(DatumGetPointer(data[i]));
	}
	GetCurrentTransactionId();
	tippy_store_put(values, count);
	tippy_store_log(values, count, NULL, 0);
	PG_RETURN_VOID();
}

Datum
probe_get(PG_FUNCTION_ARGS)
{
	TippyValueKey key = read_key(PG_GETARG_DATUM(0));
	StringInfoData out;

	pq_begintypsend(&out);
	if (!tippy_store_get(&key, &out, NULL))
		PG_RETURN_NULL();
	PG_RETURN_BYTEA_P(pq_endtypsend(&out));
}

Datum
probe_get_many(PG_FUNCTION_ARGS)
{
	int count;
	TippyValue *values = read_keys(PG_GETARG_ARRAYTYPE_P(0), &count);

	InitMaterializedSRF(fcinfo, 0);
	tippy_store_get_many(values, count, NULL);
	for (int i = 0; i < count; i++)
		emit_value(fcinfo, &values[i]);
	return 0;
}

Datum
probe_scan(PG_FUNCTION_ARGS)
{
	TippyValueKey first = read_key(PG_GETARG_DATUM(0));
	TippyValueKey last = read_key(PG_GETARG_DATUM(1));
	TippyStoreScan *scan = tippy_store_scan_begin(&first, &last, PG_GETARG_BOOL(2));
	const TippyValue *value;

	InitMaterializedSRF(fcinfo, 0);
	while ((value = tippy_store_scan_next(scan)) != NULL)
		emit_value(fcinfo, value);
	tippy_store_scan_end(scan);
	return 0;
}

Datum
probe_delete(PG_FUNCTION_ARGS)
{
	int count;
	Datum *datums = elements(PG_GETARG_ARRAYTYPE_P(0), &count);
	TippyValueKey *keys = palloc(count * sizeof(TippyValueKey));

	for (int i = 0; i < count; i++)
		keys[i] = read_key(datums[i]);
	tippy_store_delete(keys, count, true);
	PG_RETURN_VOID();
}

/* Takes the space and the clock from a key. */
Datum
probe_delete_space(PG_FUNCTION_ARGS)
{
	TippyValueKey key = read_key(PG_GETARG_DATUM(0));

	tippy_store_delete_space(key.space, key.clock);
	PG_RETURN_VOID();
}

Datum
probe_spaces(PG_FUNCTION_ARGS)
{
	int count;
	TippySpace *spaces = tippy_store_spaces(&count);

	InitMaterializedSRF(fcinfo, 0);
	for (int i = 0; i < count; i++)
		emit(fcinfo,
			 (Datum[]){write_key(&(TippyValueKey){.space = spaces[i]}),
					   UInt64GetDatum(tippy_store_space_size(spaces[i]))},
			 (bool[2]){0});
	return 0;
}

Datum
probe_compact(PG_FUNCTION_ARGS)
{
	tippy_store_compact(PG_GETARG_OID(0));
	PG_RETURN_VOID();
}

/* What the next format might write, under the resource manager's published id. */
Datum
probe_log_future_record(PG_FUNCTION_ARGS)
{
	char format = 2;

	XLogBeginInsert();
	XLogRegisterData(&format, sizeof(format));
	XLogFlush(XLogInsert(187, 0));
	PG_RETURN_VOID();
}

Datum
probe_shards(PG_FUNCTION_ARGS)
{
	int count;
	TippyShard *shards = tippy_local_shards(PG_GETARG_OID(0), &count);

	InitMaterializedSRF(fcinfo, 0);
	for (int i = 0; i < count; i++)
	{
		TippyKey first = tippy_key_make(shards[i].origin, shards[i].first);

		emit(fcinfo,
			 (Datum[]){PointerGetDatum(&first), UInt32GetDatum(shards[i].number), UInt64GetDatum(shards[i].bytes)},
			 (bool[3]){0});
	}
	return 0;
}
