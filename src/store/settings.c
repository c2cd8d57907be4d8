/*
 * settings.c
 *	  The store's settings, and the sizes that follow from them.
 */
#include "postgres.h"

#include <limits.h>
#include <sys/resource.h>

#include "miscadmin.h"
#include "utils/guc.h"

#include "store/internal.h"

#define KB ((Size) 1024)
#define MB (1024 * KB)

/* For the files that compactions and walks hold beyond LevelDB's own count. */
#define SPARE_DESCRIPTORS 200

int tippy_shard_size = 32 * 1024;
int tippy_store_timeout = 60 * 1000;
bool tippy_direct_reads = true;

static int cache_size = 128 * 1024;
static int max_open_files = 100;
bool tippy_store_salvage = false;

void
tippy_store_settings_init(void)
{
	DefineCustomIntVariable("tippy.cache_size", "Shared memory for the cache and write buffer of row values.", NULL,
							&cache_size, cache_size, 1024, MAX_KILOBYTES, PGC_POSTMASTER, GUC_UNIT_KB, NULL, NULL,
							NULL);
	DefineCustomIntVariable("tippy.shard_size", "Size at which a shard is closed and the next one opened.", NULL,
							&tippy_shard_size, tippy_shard_size, 8, MAX_KILOBYTES, PGC_SIGHUP, GUC_UNIT_KB, NULL, NULL,
							NULL);
	DefineCustomIntVariable("tippy.max_open_files", "Most files that LevelDB keeps open, with their indexes in memory.",
							NULL, &max_open_files, max_open_files, 74, 50000, PGC_POSTMASTER, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("tippy.store_timeout", "Longest wait for one answer of the storage worker.", NULL,
							&tippy_store_timeout, tippy_store_timeout, 100, INT_MAX, PGC_USERSET, GUC_UNIT_MS, NULL,
							NULL, NULL);
	DefineCustomBoolVariable("tippy.direct_reads", "Lets a session read LevelDB's tables without the storage worker.",
							 NULL, &tippy_direct_reads, true, PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomBoolVariable("tippy.salvage", "Gives up the damaged parts of LevelDB's files at startup.",
							 "The rows that they held are lost, and reading them raises an error.",
							 &tippy_store_salvage, false, PGC_POSTMASTER, GUC_NOT_IN_SAMPLE, NULL, NULL, NULL);
}

static Size
eighth_of_cache(Size least, Size most)
{
	return Max(least, Min(most, cache_size * KB / 8));
}

Size
tippy_queue_bytes(void)
{
	return eighth_of_cache(512 * KB, 64 * MB);
}

Size
tippy_cache_bytes(void)
{
	return cache_size * KB - tippy_queue_bytes();
}

/* A compaction that ran out of descriptors would stop all writes. */
static int
affordable_open_files(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= (rlim_t) max_open_files + SPARE_DESCRIPTORS)
		return max_open_files;
	return (int) limit.rlim_cur - SPARE_DESCRIPTORS;
}

TippyEngineOptions
tippy_engine_options(void)
{
	return (TippyEngineOptions){
		.directory = TIPPY_STORE_DIRECTORY,
		.write_buffer_size = eighth_of_cache(MB, 64 * MB),
		.block_cache_size = eighth_of_cache(MB, 256 * MB),
		.max_open_files = affordable_open_files(),
		.sync = enableFsync,
		.salvage = tippy_store_salvage,
		.crc = tippy_extend_crc,
		.backup_is_running = tippy_backup_is_running,
		.save_state = tippy_save_state,
	};
}
