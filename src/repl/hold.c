/*
 * hold.c
 *	  Lend out the lock that a writer holds while its commit becomes visible.
 */
#include "postgres.h"

#include "repl/hold.h"
#include "repl/state.h"

static void
lock_commits(LOCKMODE mode)
{
	LOCKTAG tag = tippy_repl_lock_tag(TIPPY_LOCK_COMMIT, InvalidOid);

	(void) LockAcquire(&tag, mode, false, false);
}

void
tippy_repl_hold_commits(void)
{
	lock_commits(ExclusiveLock);
}

void
tippy_repl_obey_hold(void)
{
	lock_commits(ShareLock);
}
