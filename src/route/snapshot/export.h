/*
 * export.h
 *	  Share the cut of an exported snapshot with the sessions that import it.
 */
#ifndef TIPPY_EXPORT_H
#define TIPPY_EXPORT_H

#include "route/history/cut.h"

extern void tippy_export_init(void);

/* A transaction exports at most one cut, however many snapshots it exports. */
extern bool tippy_export_exists(void);
extern void tippy_export_begin(const TippyCut *cut);
extern void tippy_export_end(void);

/* The backend that has exported the snapshot of that name, or NULL if its transaction has ended. */
extern PGPROC *tippy_exporter_of(const char *name);

/* A copy of the cut that it exports now, or NULL.  The caller holds the history's lock. */
extern TippyCut *tippy_export_read(const PGPROC *exporter);

#endif /* TIPPY_EXPORT_H */
