/*
 * verify.c
 *	  tippy.verify(): check that LevelDB holds all that a table's rows need.
 *
 * The keys that should exist are merged with a walk through the store.  That
 * reads LevelDB's files and checks their checksums even where the cache could
 * have answered.  Our snapshot keeps VACUUM from taking what we look for.
 */
#include "postgres.h"

#include "access/xact.h"
#include "funcapi.h"
#include "storage/bufmgr.h"
#include "utils/builtins.h"
#include "utils/resowner.h"
#include "utils/snapmgr.h"

#include "am/internal.h"
#include "common/progress.h"

typedef struct Check
{
	Relation rel;
	ReturnSetInfo *result;
	TippyKeySet *stubs;
	TippyKeySet *parts;
	TippyKeySet *handles;
} Check;

/* Looks at a value that was found as expected. */
typedef void (*Inspector)(Check *check, const TippyKeyEntry *expected, const TippyValue *value);

static void
report(Check *check, const ItemPointerData *tid, const char *problem)
{
	Datum values[2] = {PointerGetDatum(tid), CStringGetTextDatum(problem)};
	bool isnull[2] = {tid == NULL, false};

	tuplestore_putvalues(check->result->setResult, check->result->setDesc, values, isnull);
	pfree(DatumGetPointer(values[1]));
}

static void
expect_row(HeapTuple stub, void *arg)
{
	Check *check = arg;
	TippyKeyEntry entry = {.tid = stub->t_self};

	if (tippy_stub_parse(stub->t_data, stub->t_len, &entry.version))
		tippy_keyset_add(check->stubs, &entry);
	else
		report(check, &stub->t_self, "stub is invalid");
}

static void
inspect_row(Check *check, const TippyKeyEntry *expected, const TippyValue *value)
{
	if (!tippy_row_is_valid(value))
	{
		report(check, &expected->tid, "row is invalid");
		return;
	}
	for (int i = tippy_row_count_large(value) - 1; i >= 0; i--)
	{
		TippyLargeRef ref = tippy_row_large(value, i);
		TippyKeyEntry entry = {tippy_handle_version(ref.handle, ref.clock), 0, sizeof(TippyRowId), expected->tid};

		tippy_keyset_add(check->handles, &entry);
		entry.version.id = expected->version.id;
		entry.length = ref.size;
		for (; entry.part * TIPPY_LARGE_PART < ref.size; entry.part++)
			tippy_keyset_add(check->parts, &entry);
	}
}

static void
inspect_length(Check *check, const TippyKeyEntry *expected, const TippyValue *value)
{
	if (value->length != expected->length)
		report(check, &expected->tid, "large value has the wrong length");
}

/* What is expected has the length of the whole column. */
static void
inspect_part(Check *check, const TippyKeyEntry *expected, const TippyValue *value)
{
	char *bytes = palloc(TIPPY_LARGE_PART);

	if (!tippy_large_unpack(value, expected->length, bytes))
		report(check, &expected->tid, "large value has the wrong length");
	pfree(bytes);
}

static void
inspect_locator(Check *check, const TippyKeyEntry *expected, const TippyValue *value)
{
	if (value->length != sizeof(ItemPointerData) || memcmp(value->data, &expected->tid, value->length) != 0)
		report(check, &expected->tid, "locator points elsewhere");
}

static void
check_kind(Check *check, TippyKind kind, TippyKeySet *keys, Inspector inspect, const char *missing)
{
	TippyStoreScan *scan;
	const TippyValue *value;
	const TippyKeyEntry *expected;

	tippy_progress_begin(RelationGetRelid(check->rel), "checking values", tippy_keyset_count(keys));
	scan = tippy_space_scan(tippy_space_of(check->rel), kind, NULL, true);
	value = tippy_store_scan_next(scan);
	for (tippy_keyset_rewind(keys); (expected = tippy_keyset_peek(keys)) != NULL; tippy_keyset_advance(keys))
	{
		while (value != NULL && tippy_keyset_compare(expected, &value->key) > 0)
			value = tippy_store_scan_next(scan);
		if (value != NULL && tippy_keyset_compare(expected, &value->key) == 0)
			inspect(check, expected, value);
		else
			report(check, &expected->tid, missing);
		tippy_progress_advance();
	}
	tippy_store_scan_end(scan);
	tippy_progress_end();
}

static void
check_table(Check *check)
{
	tippy_store_check_files();
	check->stubs = tippy_keyset_create();
	check->parts = tippy_keyset_create();
	check->handles = tippy_keyset_create();

	tippy_stub_walk(check->rel, GetActiveSnapshot(), GetAccessStrategy(BAS_BULKREAD), false, expect_row, check);
	check_kind(check, TIPPY_KIND_ROW, check->stubs, inspect_row, "row is missing from LevelDB");
	check_kind(check, TIPPY_KIND_LARGE, check->parts, inspect_part, "large value is missing from LevelDB");
	check_kind(check, TIPPY_KIND_HANDLE, check->handles, inspect_length, "handle is missing from LevelDB");
	if (tippy_is_shared(check->rel))
		check_kind(check, TIPPY_KIND_LOCATOR, check->stubs, inspect_locator, "locator is missing from LevelDB");

	tippy_keyset_free(check->stubs);
	tippy_keyset_free(check->parts);
	tippy_keyset_free(check->handles);
}

/* Damage that keeps us from reading on, such as a bad checksum, becomes the last row. */
void
tippy_verify_table(Relation rel, ReturnSetInfo *result)
{
	MemoryContext caller = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	Check check = {.rel = rel, .result = result};
	ErrorData *volatile error = NULL;

	BeginInternalSubTransaction(NULL);
	PG_TRY();
	{
		check_table(&check);
		ReleaseCurrentSubTransaction();
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(caller);
		error = CopyErrorData();
		FlushErrorState();
		RollbackAndReleaseCurrentSubTransaction();
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	CurrentResourceOwner = owner;

	if (error == NULL)
		return;
	if (error->sqlerrcode != ERRCODE_DATA_CORRUPTED && error->sqlerrcode != ERRCODE_IO_ERROR &&
		error->sqlerrcode != ERRCODE_UNDEFINED_FILE)
		ReThrowError(error);
	report(&check, NULL, error->detail != NULL ? psprintf("%s: %s", error->message, error->detail) : error->message);
}
