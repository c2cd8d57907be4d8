/*
 * launcher.h
 *	  The worker that starts and stops each member database's workers.
 */
#ifndef TIPPY_LAUNCHER_H
#define TIPPY_LAUNCHER_H

#include "cluster/database.h"

extern int tippy_launcher_workers_per_database(void);

/* In a worker that the launcher started: its database's entry, which lasts as long as the worker. */
extern TippyDatabase *tippy_my_database;

#endif /* TIPPY_LAUNCHER_H */
