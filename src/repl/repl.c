/*
 * repl.c
 *	  Set up replication.  docs/replication.md explains the protocol.
 */
#include "postgres.h"

#include "utils/guc.h"
#include "utils/rel.h"

#include "am/am.h"
#include "repl/repl.h"
#include "repl/shared.h"
#include "repl/state.h"

int tippy_commit_timeout;
int tippy_max_log_size;

/* The workers ask this: they run only for members, and must not skip a table while one leaves. */
bool
tippy_is_replicated_kind(Relation rel)
{
	return tippy_class_can_replicate(rel->rd_rel) && tippy_is_tippy_table(rel);
}

bool
tippy_is_shared_table(Relation rel)
{
	return tippy_is_replicated_kind(rel) && tippy_in_cluster();
}

void
tippy_repl_init(void)
{
	DefineCustomIntVariable("tippy.commit_timeout",
							"Time that a commit waits for synchronous followers that make no progress.", NULL,
							&tippy_commit_timeout, 30000, 10, INT_MAX, PGC_USERSET, GUC_UNIT_MS, NULL, NULL, NULL);
	DefineCustomIntVariable("tippy.max_log_size", "Size of the replication log that is kept for absent followers.",
							"A follower that has missed more gets a new copy.", &tippy_max_log_size, 1024 * 1024, 256,
							INT_MAX, PGC_SIGHUP, GUC_UNIT_KB, NULL, NULL, NULL);

	tippy_repl_state_init();
	tippy_permit_init();
	tippy_commit_init();
	tippy_gate_init();
	tippy_cluster_register_worker("tippy decoder", "tippy_decoder_main");
	tippy_cluster_register_worker("tippy sender", "tippy_sender_main");
}
