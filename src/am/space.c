/*
 * space.c
 *	  Give each relation file its own space in the store, and copy spaces.
 *
 * A space belongs to a file, not to a table, so TRUNCATE and rewrites switch
 * to a new one just as they switch files, and roll back as well.  The low half
 * of the storage id is the file's number.  The high half is what else makes
 * that unique in a database:
 *
 *		0						a file in the database's default tablespace
 *		a tablespace's OID		a file in another
 *		2^32 - 1 - a backend	a temporary file of that backend, anywhere
 *
 * So ALTER DATABASE SET TABLESPACE changes no id, and a database's clone has
 * the same ids as its template.
 */
#include "postgres.h"

#include <sys/stat.h>

#include "catalog/pg_am.h"
#include "catalog/pg_database.h"
#include "catalog/pg_tablespace.h"
#include "common/relpath.h"
#include "miscadmin.h"
#include "postmaster/postmaster.h"
#include "storage/fd.h"
#include "storage/lock.h"
#include "utils/memutils.h"

#include "am/internal.h"

#define FIRST_TEMPORARY (PG_UINT32_MAX - MAX_BACKENDS)

#define COPY_VALUES 256
#define COPY_BYTES (512 * 1024)

static uint32
high_half(TippySpace space)
{
	return (uint32) (space.storage >> 32);
}

TippySpace
tippy_space_of_file(const RelFileLocator *file, ProcNumber backend)
{
	uint64 high = tippy_file_tablespace(*file) == MyDatabaseTableSpace ? 0 : tippy_file_tablespace(*file);

	if (backend != INVALID_PROC_NUMBER)
		high = PG_UINT32_MAX - backend;
	return (TippySpace){tippy_file_database(*file), high << 32 | tippy_file_number(*file)};
}

TippySpace
tippy_space_of(Relation rel)
{
	return tippy_space_of_file(&tippy_relation_file(rel), rel->rd_backend);
}

bool
tippy_space_is_temporary(TippySpace space)
{
	return high_half(space) >= FIRST_TEMPORARY;
}

/* Is it certain that there is no such file, or that it is empty? */
static bool
is_absent(const char *path, bool or_empty)
{
	struct stat status;

	if (stat(path, &status) != 0)
		return errno == ENOENT;
	return or_empty && status.st_size == 0;
}

static bool
file_is_absent(TippySpace space, Oid tablespace, bool or_empty)
{
	char *directory = GetDatabasePath(space.database, tablespace);
	char path[MAXPGPATH];

	if (tippy_space_is_temporary(space))
		snprintf(path, sizeof(path), "%s/t%u_%u", directory, PG_UINT32_MAX - high_half(space), (Oid) space.storage);
	else
		snprintf(path, sizeof(path), "%s/%u", directory, (Oid) space.storage);
	pfree(directory);
	return is_absent(path, or_empty);
}

static bool
temporary_file_is_absent(TippySpace space, bool or_empty)
{
	DIR *directory = AllocateDir("pg_tblspc");
	bool absent = file_is_absent(space, DEFAULTTABLESPACE_OID, or_empty);
	struct dirent *entry;

	while (absent && (entry = ReadDir(directory, "pg_tblspc")) != NULL)
		if (OidIsValid(atooid(entry->d_name)))
			absent = file_is_absent(space, atooid(entry->d_name), or_empty);
	FreeDir(directory);
	return absent;
}

/* Might any stub refer to this space?  Yes if its tablespace is not mounted, so that we cannot tell. */
bool
tippy_space_has_pages(TippySpace space, Oid default_tablespace)
{
	Oid tablespace = high_half(space) != 0 ? high_half(space) : default_tablespace;
	char *path;
	bool mounted;

	if (tippy_space_is_temporary(space))
		return !temporary_file_is_absent(space, true);

	path = GetDatabasePath(space.database, tablespace);
	if (high_half(space) != 0)
		get_parent_directory(path);
	mounted = !is_absent(path, false);
	pfree(path);
	return !mounted || !file_is_absent(space, tablespace, true);
}

/* Refuse a file that would share its space.  Either case needs the OID counter to have gone round. */
void
tippy_space_check_new(Relation rel, const RelFileLocator *file)
{
	if (RelationUsesLocalBuffers(rel))
	{
		if (!temporary_file_is_absent(tippy_space_of_file(file, rel->rd_backend), false))
			ereport(ERROR, (errcode(ERRCODE_DUPLICATE_FILE),
							errmsg("could not create storage for table \"%s\"", RelationGetRelationName(rel)),
							errdetail("Another temporary table has a file with the same number."),
							errhint("Run the statement again.")));
	}
	else if (tippy_space_is_temporary(tippy_space_of_file(file, INVALID_PROC_NUMBER)))
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("cannot store a tippy table in the tablespace with OID %u", tippy_file_tablespace(*file)),
				 errhint("Use a tablespace whose OID is below %u.", FIRST_TEMPORARY)));
}

/* Walk a space's values of one kind, or of all kinds for zero; of one row, or of all rows for NULL. */
TippyStoreScan *
tippy_space_scan(TippySpace space, TippyKind kind, const TippyRowId *id, bool with_data)
{
	TippyValueKey first = {.space = space, .kind = kind};
	TippyValueKey last = {
		.space = space, .kind = kind != 0 ? kind : PG_UINT8_MAX, .clock = PG_UINT64_MAX, .part = PG_UINT32_MAX};

	if (id != NULL)
		first.row = last.row = *id;
	else
		memset(&last.row, 0xFF, sizeof(last.row));
	return tippy_store_scan_begin(&first, &last, with_data);
}

/*
 * A copied value keeps its clock, since its stub is copied byte for byte, and
 * so no watermark protects it.  This lock does: a transaction that copies holds
 * it to its end, and spaces of the database are swept only by one who gets it.
 */
static LOCKTAG
sweep_lock(Oid database)
{
	LOCKTAG tag;

	SET_LOCKTAG_OBJECT(tag, InvalidOid, AccessMethodRelationId, database, 0);
	return tag;
}

/* ALTER DATABASE SET TABLESPACE holds this one exclusively while the files move. */
static LOCKTAG
database_lock(Oid database)
{
	LOCKTAG tag;

	SET_LOCKTAG_OBJECT(tag, InvalidOid, DatabaseRelationId, database, 0);
	return tag;
}

bool
tippy_space_try_lock_sweep(Oid database)
{
	LOCKTAG sweep = sweep_lock(database);
	LOCKTAG object = database_lock(database);

	if (LockAcquire(&sweep, ShareLock, false, true) == LOCKACQUIRE_NOT_AVAIL)
		return false;
	if (LockAcquire(&object, AccessShareLock, false, true) != LOCKACQUIRE_NOT_AVAIL)
		return true;
	LockRelease(&sweep, ShareLock, false);
	return false;
}

void
tippy_space_unlock_sweep(Oid database)
{
	LOCKTAG sweep = sweep_lock(database);
	LOCKTAG object = database_lock(database);

	LockRelease(&object, AccessShareLock, false);
	LockRelease(&sweep, ShareLock, false);
}

/* Remove what an earlier file with the same number has left; its handles could clash with the newcomer's. */
static void
clear_space(TippySpace space)
{
	TippyStoreScan *scan = tippy_space_scan(space, 0, NULL, false);
	bool empty = tippy_store_scan_next(scan) == NULL;

	tippy_store_scan_end(scan);
	if (!empty)
	{
		tippy_store_delete_space(space, tippy_clock_next());
		tippy_store_flush();
	}
}

void
tippy_space_copy(TippySpace from, TippySpace to, bool logged)
{
	LOCKTAG lock = sweep_lock(to.database);
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "tippy copy", ALLOCSET_DEFAULT_SIZES);
	TippyStoreScan *scan;
	const TippyValue *value;

	(void) LockAcquire(&lock, RowExclusiveLock, false, false);
	clear_space(to);

	scan = tippy_space_scan(from, 0, NULL, true);
	value = tippy_store_scan_next(scan);
	while (value != NULL)
	{
		TippyValue values[COPY_VALUES];
		Size bytes = 0;
		int count = 0;

		CHECK_FOR_INTERRUPTS();
		for (; value != NULL && count < COPY_VALUES && bytes < COPY_BYTES; value = tippy_store_scan_next(scan))
		{
			values[count] = *value;
			values[count].key.space = to;
			values[count++].data = memcpy(MemoryContextAlloc(context, value->length), value->data, value->length);
			bytes += value->length;
		}
		tippy_store_put(values, count);
		if (logged)
			tippy_store_log(values, count, NULL, 0);
		MemoryContextReset(context);
	}
	tippy_store_scan_end(scan);
	MemoryContextDelete(context);

	/* Whoever gives out handles in the new space must see the copied ones. */
	tippy_store_drain();
}

/*
 * Give a database that is being created the values of its template.  Nobody
 * tells us which that is, but CREATE DATABASE holds ShareLock on it and on no
 * other, and has made sure that it has no sessions.
 */
void
tippy_space_clone_database(Oid database)
{
	int count;
	TippySpace *spaces = tippy_store_spaces(&count);

	for (int i = 0; i < count; i++)
	{
		LOCKTAG template = database_lock(spaces[i].database);

		if (tippy_lock_held_by_me(&template, ShareLock) && !tippy_space_is_temporary(spaces[i]))
			tippy_space_copy(spaces[i], (TippySpace){database, spaces[i].storage}, true);
	}
}
