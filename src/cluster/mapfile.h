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

extern bool tippy_mapfile_exists(Oid database);
extern void tippy_mapfile_remove(Oid database);

#endif /* TIPPY_MAPFILE_H */
