/*
 * mapfile.h
 *	  The copy of a cluster's records on disk, from which a node starts without etcd.
 */
#ifndef TIPPY_MAPFILE_H
#define TIPPY_MAPFILE_H

#include "cluster/records.h"

/* Durably replace the file, unless it already holds the durable ones among these pairs. */
extern void tippy_mapfile_write(Oid database, List *pairs);

/* Returns NULL if there is no file, or, with a warning, if it is unusable. */
extern TippyRecords *tippy_mapfile_read(Oid database, const char *prefix);

/* The same in two steps, without the warning.  "found", unless it is NULL, gets the pairs. */
extern char *tippy_mapfile_text(Oid database);
extern TippyRecords *tippy_mapfile_parse(const char *text, const char *prefix, List **found);

/*
 * A random number that tells this data directory from others, even from those
 * that were copied from the same initdb.  It is 0 until the launcher has made it.
 */
extern void tippy_server_id_make(void);
extern uint64 tippy_server_id(void);

/* Tells apart the base backups that this data directory may have been restored from; 0 for none. */
extern uint32 tippy_backup_id(void);

extern bool tippy_mapfile_exists(Oid database);
extern void tippy_mapfile_remove(Oid database);

#endif /* TIPPY_MAPFILE_H */
