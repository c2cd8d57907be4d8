/*
 * tippy.c
 *	  Load the extension: each layer registers its settings, shared memory,
 *	  workers and hooks, lowest layer first.
 */
#include "postgres.h"

#include "fmgr.h"
#include "miscadmin.h"
#include "utils/guc.h"

#include "am/am.h"
#include "cluster/bypass.h"
#include "cluster/cluster.h"
#include "common/identity.h"
#include "common/progress.h"
#include "common/shared.h"
#include "common/watch.h"
#include "constraint/constraint.h"
#include "ddl/ddl.h"
#include "doc/doc.h"
#include "failover/failover.h"
#include "keys/home.h"
#include "memnode/memnode.h"
#include "move/move.h"
#include "peer/link.h"
#include "repl/repl.h"
#include "route/route.h"
#include "sequence/sequence.h"
#include "store/store.h"
#include "view/view.h"

PG_MODULE_MAGIC;

PGDLLEXPORT void _PG_init(void);

void
_PG_init(void)
{
	if (!process_shared_preload_libraries_in_progress)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE), errmsg("tippy is not in shared_preload_libraries"),
				 errhint("Add tippy to shared_preload_libraries in postgresql.conf and restart the server.")));

	/* common */
	tippy_shared_init();
	tippy_identity_init();
	tippy_watch_init();
	tippy_progress_init();

	/* store, after the memory node that may hold it */
	tippy_memnode_init();
	tippy_store_init();

	/* The executor's hooks from here on matter only in a cluster. */
	tippy_bypass_begin();

	/* am */
	tippy_am_init();

	/* cluster */
	tippy_cluster_init();

	/* peer */
	tippy_link_init();

	/* repl */
	tippy_repl_init();

	/* keys */
	tippy_keys_init();

	/* sequence, whose hooks must run inside those of the layers around it */
	tippy_sequence_init();

	/* view, likewise */
	tippy_views_init();

	/* route */
	tippy_route_init();

	/* ddl */
	tippy_ddl_init();

	/* failover */
	tippy_failover_init();

	/* constraint */
	tippy_constraint_init();

	/* move */
	tippy_move_init();

	/* doc */
	tippy_doc_init();

	tippy_bypass_end();
	MarkGUCPrefixReserved("tippy");
}
