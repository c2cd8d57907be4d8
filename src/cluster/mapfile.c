/*
 * mapfile.c
 *	  Keep a cluster's records in the data directory.
 *
 * pg_tippy_map/<database OID> is text:
 *
 *		tippy map <format> <CRC-32C of the rest, in hexadecimal>
 *		{"records": [[key, value], ...], "revision": that of the newest of them}
 *
 * pg_tippy_map/server holds the server's id, as 16 hexadecimal digits.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "access/xlog.h"
#include "lib/stringinfo.h"
#include "storage/fd.h"

#include "cluster/mapfile.h"
#include "common/crc.h"

#define MAP_DIRECTORY "pg_tippy_map"
#define SERVER_ID_FILE MAP_DIRECTORY "/server"
#define MAP_FORMAT 1

static char *
file_path(Oid database)
{
	return psprintf(MAP_DIRECTORY "/%u", database);
}

static char *
add_header(const char *body)
{
	return psprintf("tippy map %d %08x\n%s", MAP_FORMAT, tippy_text_crc(body), body);
}

/* Returns NULL if there is no such file. */
static char *
read_text(const char *path)
{
	FILE *file = AllocateFile(path, PG_BINARY_R);
	StringInfoData text;
	char buffer[BLCKSZ];
	bool failed;

	if (file == NULL && errno == ENOENT)
		return NULL;
	if (file == NULL)
		ereport(ERROR, (errcode_for_file_access(), errmsg("could not open file \"%s\": %m", path)));

	initStringInfo(&text);
	while (!feof(file) && !ferror(file))
		appendBinaryStringInfo(&text, buffer, (int) fread(buffer, 1, sizeof(buffer), file));
	failed = ferror(file);
	FreeFile(file);
	if (failed)
		ereport(ERROR, (errcode_for_file_access(), errmsg("could not read file \"%s\": %m", path)));
	return text.data;
}

static void
write_text(const char *path, const char *text)
{
	char *temporary = psprintf("%s.tmp", path);
	FILE *file;
	bool failed;

	if (MakePGDirectory(MAP_DIRECTORY) == 0)
		fsync_fname(".", true);
	file = AllocateFile(temporary, PG_BINARY_W);
	if (file == NULL)
		ereport(ERROR, (errcode_for_file_access(), errmsg("could not create file \"%s\": %m", temporary)));
	failed = fputs(text, file) == EOF;
	if (FreeFile(file) != 0 || failed)
		ereport(ERROR, (errcode_for_file_access(), errmsg("could not write file \"%s\": %m", temporary)));
	durable_rename(temporary, path, ERROR);
}

void
tippy_mapfile_write(Oid database, List *pairs)
{
	json_t *items = tippy_json(json_array());
	char *path = file_path(database);
	json_int_t revision = 0;
	ListCell *cell;
	char *old;
	char *text;

	foreach (cell, pairs)
	{
		const TippyEtcdPair *pair = lfirst(cell);

		if (!tippy_record_is_durable(pair->key))
			continue;
		json_array_append(items, tippy_json(json_pack("[ss]", pair->key, pair->value)));
		revision = Max(revision, pair->modified);
	}
	text = add_header(tippy_json_text(tippy_json(json_pack("{sO sI}", "records", items, "revision", revision))));

	old = read_text(path);
	if (old == NULL || strcmp(old, text) != 0)
		write_text(path, text);
}

char *
tippy_mapfile_text(Oid database)
{
	return read_text(file_path(database));
}

TippyRecords *
tippy_mapfile_parse(const char *text, const char *prefix, List **found)
{
	const char *newline = strchr(text, '\n');
	List *pairs = NIL;
	TippyRecords *records;
	json_int_t revision;
	json_t *items;

	if (newline == NULL || strcmp(add_header(newline + 1), text) != 0 ||
		json_unpack(tippy_json(json_loads(newline + 1, 0, NULL)), "{so sI}", "records", &items, "revision",
					&revision) != 0)
		return NULL;

	for (size_t i = 0; i < json_array_size(items); i++)
	{
		TippyEtcdPair *pair = palloc0(sizeof(*pair));

		if (json_unpack(json_array_get(items, i), "[ss]", &pair->key, &pair->value) != 0)
			return NULL;
		pairs = lappend(pairs, pair);
	}
	if (found != NULL)
		*found = pairs;
	records = tippy_records_decode(prefix, pairs, revision);
	records->changed = records->map.revision;
	return records;
}

TippyRecords *
tippy_mapfile_read(Oid database, const char *prefix)
{
	char *path = file_path(database);
	char *text = read_text(path);
	TippyRecords *records = text != NULL ? tippy_mapfile_parse(text, prefix, NULL) : NULL;

	if (text != NULL && records == NULL)
		ereport(WARNING, (errcode(ERRCODE_DATA_CORRUPTED),
						  errmsg("file \"%s\" is damaged or from another version of tippy", path),
						  errdetail("It will be replaced as soon as etcd answers.")));
	return records;
}

void
tippy_server_id_make(void)
{
	if (tippy_server_id() == 0)
		write_text(SERVER_ID_FILE, psprintf("%.16s\n", tippy_new_token()));
}

uint64
tippy_server_id(void)
{
	char *text = read_text(SERVER_ID_FILE);

	return text != NULL ? strtoull(text, NULL, 16) : 0;
}

/* Recovery leaves the backup's label behind under this name. */
uint32
tippy_backup_id(void)
{
	char *label = read_text(BACKUP_LABEL_OLD);

	return label != NULL ? tippy_text_crc(label) | 1 : 0;
}

bool
tippy_mapfile_exists(Oid database)
{
	struct stat status;

	return stat(file_path(database), &status) == 0;
}

void
tippy_mapfile_remove(Oid database)
{
	if (tippy_mapfile_exists(database))
		durable_unlink(file_path(database), WARNING);
}
