/*
 * reader.c
 *	  A backend's direct reader of LevelDB's tables.
 *
 * Its list of tables may be of any age.  A value that it cannot find costs a
 * trip to the worker, whose answer tells whether there is a newer list.  Files
 * are opened through PostgreSQL's virtual descriptors, and so within
 * max_files_per_process.  The tables' indexes live in the shared cache.
 *
 * Of a level with very many tables, the list holds only those around the key
 * that was wanted when it was fetched, so that it does not grow with the data.
 */
#include "postgres.h"

#include <fcntl.h>

#include "storage/fd.h"
#include "utils/memutils.h"
#include "utils/wait_event.h"

#include "store/block.h"
#include "store/internal.h"

/* Fetching the list costs about as much as one trip for each so many tables. */
#define TABLES_PER_TRIP 128

/* The list holds a table of each level for so much of the cache, which is less than a table's index takes there. */
#define CACHE_PER_TABLE ((Size) 32 * 1024)
#define LEAST_TABLES 64

/* Keys of this kind, in no database, name the parts of indexes in the cache. */
#define KIND_INDEX_PART 0xFF

TippyTableReadHook tippy_table_read_hook;

static TippyDirect *reader;
static MemoryContext list_context;
static const TippyTable *tables;
static File *files; /* of each table; zero until it is opened */
static Size ntables;
static Size nlisted; /* by the worker; more than "ntables" if some were left out */
static uint64 generation;
static Size stale_trips; /* that another list might have saved */

static bool
read_table(void *self, const TippyTable *table, uint64_t offset, size_t size, char *to)
{
	File *file = &files[table - tables];

	tippy_count(TIPPY_COUNT_TABLE_READS, 1);
	if (tippy_table_read_hook != NULL)
		return tippy_table_read_hook(table, offset, size, to);
	if (*file <= 0)
	{
		char path[MAXPGPATH];

		snprintf(path, sizeof(path), TIPPY_STORE_DIRECTORY "/leveldb/%06llu.ldb", (unsigned long long) table->number);
		*file = PathNameOpenFile(path, O_RDONLY | PG_BINARY);
	}
	return *file > 0 && FileRead(*file, to, (int) size, (off_t) offset, WAIT_EVENT_DATA_FILE_READ) == (int) size;
}

static TippyValueKey
part_key(const TippyTable *table, uint32 part)
{
	return (TippyValueKey){{InvalidOid, table->number}, KIND_INDEX_PART, {.serial = table->size}, table->address, part};
}

static void
remember_part(void *self, const TippyTable *table, uint32_t part, const char *data, size_t size)
{
	tippy_store_remember(&(TippyValue){part_key(table, part), data, size});
}

static size_t
recall_part(void *self, const TippyTable *table, uint32_t part, char *to)
{
	TippyValueKey key = part_key(table, part);

	return tippy_store_recall(&key, to, TIPPY_INDEX_PART_MAX);
}

static void
forget_tables(void)
{
	tippy_direct_use(reader, NULL, 0);
	for (; ntables > 0; ntables--)
		if (files[ntables - 1] > 0)
			FileClose(files[ntables - 1]);
	MemoryContextReset(list_context);
}

/*
 * Add a table to a list whose last run begins at "*run_start".  A run that is full
 * gives up its first quarter, for as long as the wanted key lies in or beyond its last.
 */
static void
add_table(StringInfo list, Size *run_start, const TippyTable *table, const TippyEntry *wanted)
{
	Size quarter = Max(tippy_cache_bytes() / CACHE_PER_TABLE, LEAST_TABLES) / 4;
	Size count = list->len / sizeof(TippyTable) - *run_start;
	TippyTable *run = (TippyTable *) list->data + *run_start;

	if (count > 0 && run->run != table->run)
		*run_start += count;
	else if (count == 4 * quarter)
	{
		if (tippy_compare_bound(&run[3 * quarter].first, wanted) > 0)
			return;
		memmove(run, run + quarter, 3 * quarter * sizeof(TippyTable));
		list->len -= (int) (quarter * sizeof(TippyTable));
	}
	appendBinaryStringInfo(list, (const char *) table, sizeof(TippyTable));
}

/* A list that changes while it is fetched is only less complete, and its first generation says that it is old. */
static void
fetch_tables(const TippyEntry *wanted)
{
	const TippyStoreReply *reply;
	MemoryContext caller;
	StringInfoData list;
	Size run_start = 0;
	Size listed = 0;
	uint64 first = 0;

	forget_tables();
	generation = 0;
	caller = MemoryContextSwitchTo(list_context);
	initStringInfo(&list);
	MemoryContextSwitchTo(caller);
	do
	{
		reply = tippy_channel_call(&(TippyStoreRequest){TIPPY_OP_TABLES, .number = listed});
		if (listed == 0)
			first = reply->ticket;
		for (Size at = 0; at < reply->out.size; at += sizeof(TippyTable), listed++)
		{
			TippyTable table;

			memcpy(&table, reply->out.data + at, sizeof(table));
			add_table(&list, &run_start, &table, wanted);
		}
	} while (reply->yes);

	files = MemoryContextAllocZero(list_context, list.len / sizeof(TippyTable) * sizeof(File));
	tables = (const TippyTable *) list.data;
	ntables = list.len / sizeof(TippyTable);
	nlisted = listed;
	generation = first;
	stale_trips = 0;
	tippy_direct_use(reader, tables, ntables);
}

/* Note a trip to the worker for a value, and the generation that it reported. */
void
tippy_reader_missed(uint64 current)
{
	if (current != generation || ntables < nlisted)
		stale_trips++;
}

/* Fill in an entry's data, which is valid until the next call.  False proves nothing. */
bool
tippy_reader_get(TippyEntry *entry)
{
	static const TippyDirectSource source = {NULL, read_table, remember_part, recall_part, tippy_extend_crc};

	if (!tippy_direct_reads)
		return false;
	if (unlikely(stale_trips > nlisted / TABLES_PER_TRIP))
	{
		if (list_context == NULL)
			list_context = AllocSetContextCreate(TopMemoryContext, "tippy tables", ALLOCSET_DEFAULT_SIZES);
		if (reader == NULL && (reader = tippy_direct_create(&source)) == NULL)
			return false;
		fetch_tables(entry);
	}
	return reader != NULL && tippy_direct_get(reader, entry);
}
