/*
 * wal.c
 *	  The store's WAL resource manager.
 *
 * Every record begins with one byte, TIPPY_STORE_FORMAT.  By type, there follow:
 *
 *		VALUES			uint32 length of the note, the note, entries
 *		ENTRIES			entries that logical decoding ignores: deletions and shards
 *		DELETE_SPACE	TippyDeleteSpaceRecord
 *		CLOCK			TippyClockRecord
 *		ORIGIN			TippyLocalOrigin
 *
 * Replaying a record twice does no harm, since keys never change their bytes.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xloginsert.h"
#include "catalog/pg_control.h"
#include "replication/decode.h"
#include "replication/logical.h"
#include "utils/memutils.h"

#include "common/compat.h"
#include "store/internal.h"

#define TIPPY_RMGR_ID 187

TippyDecodeHook tippy_store_decode_hook;

static void (*xlog_redo_proper)(XLogReaderState *record);

static void
begin_record(void)
{
	static const uint8 format = TIPPY_STORE_FORMAT;

	XLogBeginInsert();
	XLogRegisterData((char *) &format, sizeof(format));
}

XLogRecPtr
tippy_wal_insert(TippyRecordType type, const void *data, Size size)
{
	begin_record();
	if (size > 0)
		XLogRegisterData((char *) data, (int) size);
	return XLogInsert(TIPPY_RMGR_ID, type);
}

XLogRecPtr
tippy_store_log(const TippyValue *values, int count, const char *note, uint32 note_length)
{
	StringInfoData body;
	XLogRecPtr end;

	initStringInfo(&body);
	appendBinaryStringInfo(&body, (const char *) &note_length, sizeof(note_length));
	if (note_length > 0)
		appendBinaryStringInfo(&body, note, (int) note_length);
	for (int i = 0; i < count; i++)
		tippy_append_value(&body, &values[i]);

	begin_record();
	XLogRegisterData(body.data, body.len);
	XLogSetRecordFlags(XLOG_INCLUDE_ORIGIN);
	end = XLogInsert(TIPPY_RMGR_ID, TIPPY_RECORD_VALUES);
	pfree(body.data);
	return end;
}

/* A record, taken apart. */
typedef struct Record
{
	TippyRecordType type;
	const char *note;
	uint32 note_length;
	const char *data;
	Size size;
} Record;

static Record
parse(XLogReaderState *reader)
{
	const char *data = XLogRecGetData(reader);
	const char *end = data + XLogRecGetDataLen(reader);
	Record record = {.type = XLogRecGetInfo(reader) & ~XLR_INFO_MASK};
	int format = data < end ? (uint8) *data++ : 0;

	if (format != TIPPY_STORE_FORMAT || record.type > TIPPY_RECORD_ORIGIN)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("tippy WAL record at %X/%X has format %d and type %d, which this version cannot read",
							   LSN_FORMAT_ARGS(reader->ReadRecPtr), format, record.type),
						errhint("Install the version of tippy that wrote this WAL.")));

	if (record.type == TIPPY_RECORD_VALUES)
	{
		memcpy(&record.note_length, data, sizeof(record.note_length));
		record.note = data + sizeof(record.note_length);
		data = record.note + record.note_length;
	}
	record.data = data;
	record.size = end - data;
	return record;
}

static int
count_entries(const Record *record)
{
	TippyEntry entry;
	int count = 0;

	for (const char *at = record->data; at < record->data + record->size; count++)
		at = tippy_entry_read(at, &entry);
	return count;
}

/* Deletions have no data, and nothing asks for a key once it is garbage. */
static void
cache_entries(const Record *record)
{
	for (const char *at = record->data; at < record->data + record->size;)
	{
		TippyEntry entry;
		TippyValue value;

		at = tippy_entry_read(at, &entry);
		tippy_entry_decode(&entry, &value);
		tippy_cache_add(&value, 1);
	}
}

static void
redo(XLogReaderState *reader)
{
	Record record = parse(reader);
	TippyDeleteSpaceRecord deletion;
	TippyClockRecord clock;
	TippyLocalOrigin origin;

	/*
	 * A deletion cannot be undone, so recovery must never again end before it.
	 * During recovery, a flush advances the minimum recovery point.
	 */
	if (record.type == TIPPY_RECORD_ENTRIES || record.type == TIPPY_RECORD_DELETE_SPACE)
		XLogFlush(reader->EndRecPtr);

	switch (record.type)
	{
		case TIPPY_RECORD_VALUES:
		case TIPPY_RECORD_ENTRIES:
			tippy_queue_push(record.data, record.size);
			cache_entries(&record);
			break;
		case TIPPY_RECORD_DELETE_SPACE:
			memcpy(&deletion, record.data, sizeof(deletion));
			tippy_store_erase_space((TippySpace){deletion.database, deletion.storage}, deletion.before);
			break;
		case TIPPY_RECORD_CLOCK:
			memcpy(&clock, record.data, sizeof(clock));
			tippy_clock_restore(clock.ceiling);
			tippy_shard_restore(clock.open_shard_bytes);
			break;
		case TIPPY_RECORD_ORIGIN:
			memcpy(&origin, record.data, sizeof(origin));
			tippy_origin_restore(&origin);
			break;
	}
}

/*
 * A restartpoint can be made at any checkpoint record that has been replayed,
 * and asks nobody.  So sync before replaying one.
 */
static void
redo_xlog(XLogReaderState *reader)
{
	uint8 info = XLogRecGetInfo(reader) & ~XLR_INFO_MASK;

	if (info == XLOG_CHECKPOINT_ONLINE || info == XLOG_CHECKPOINT_SHUTDOWN)
	{
		CheckPoint checkpoint;

		memcpy(&checkpoint, XLogRecGetData(reader), sizeof(checkpoint));
		tippy_store_sync(checkpoint.redo);
	}
	xlog_redo_proper(reader);
}

/* The checkpoint that ends recovery comes before the worker's gate. */
static void
end_redo(void)
{
	tippy_store_sync(TIPPY_POSITION_ALL);
}

static void
decode(LogicalDecodingContext *context, XLogRecordBuffer *buffer)
{
	Record record = parse(buffer->record);
	const char *at = record.data;
	TippyValue *values;
	int count;

	ReorderBufferProcessXid(context->reorder, XLogRecGetXid(buffer->record), buffer->origptr);
	if (record.type != TIPPY_RECORD_VALUES || tippy_store_decode_hook == NULL)
		return;

	count = count_entries(&record);
	values = palloc(count * sizeof(TippyValue));
	for (int i = 0; i < count; i++)
	{
		TippyEntry entry;

		at = tippy_entry_read(at, &entry);
		tippy_entry_decode(&entry, &values[i]);
	}
	tippy_store_decode_hook(context, buffer, values, count, record.note, record.note_length);
	pfree(values);
}

/* This must not raise: it describes the record in the context of an error. */
static void
describe(StringInfo out, XLogReaderState *reader)
{
	uint32 size = XLogRecGetDataLen(reader);

	appendStringInfo(out, "format %d, %u bytes", size > 0 ? (uint8) XLogRecGetData(reader)[0] : 0, size);
}

static const char *
identify(uint8 info)
{
	switch (info & ~XLR_INFO_MASK)
	{
		case TIPPY_RECORD_VALUES:
			return "VALUES";
		case TIPPY_RECORD_ENTRIES:
			return "ENTRIES";
		case TIPPY_RECORD_DELETE_SPACE:
			return "DELETE_SPACE";
		case TIPPY_RECORD_CLOCK:
			return "CLOCK";
		case TIPPY_RECORD_ORIGIN:
			return "ORIGIN";
		default:
			return NULL;
	}
}

void
tippy_wal_init(void)
{
	static RmgrData manager = {
		.rm_name = "tippy",
		.rm_redo = redo,
		.rm_desc = describe,
		.rm_identify = identify,
		.rm_cleanup = end_redo,
		.rm_decode = decode,
	};

	RegisterCustomRmgr(TIPPY_RMGR_ID, &manager);
	xlog_redo_proper = RmgrTable[RM_XLOG_ID].rm_redo;
	RmgrTable[RM_XLOG_ID].rm_redo = redo_xlog;
}
