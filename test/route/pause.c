/*
 * pause.c
 *	  Hold a commit at a named step, for as long as a file of that name is in the data directory.
 *
 * Preload it ahead of tippy, so that its callbacks run after tippy's.  Its hook is
 * set later, so as to be outside tippy's.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/xact.h"
#include "fmgr.h"
#include "tcop/utility.h"
#include "utils/guc.h"

PG_MODULE_MAGIC;

PGDLLEXPORT void _PG_init(void);

static ProcessUtility_hook_type next_utility;

static void
pause_at(const char *step)
{
	if (access(step, F_OK) != 0)
		return;
	elog(LOG, "paused at %s", step);
	while (access(step, F_OK) == 0)
		pg_usleep(10000);
}

static void
process_utility(PlannedStmt *plan, const char *text, bool read_only, ProcessUtilityContext context,
				ParamListInfo params, QueryEnvironment *environment, DestReceiver *dest, QueryCompletion *completion)
{
	Node *command = plan->utilityStmt;
	bool finishes = IsA(command, TransactionStmt) && ((TransactionStmt *) command)->kind == TRANS_STMT_COMMIT_PREPARED;

	if (finishes)
		pause_at("before_finish");
	next_utility(plan, text, read_only, context, params, environment, dest, completion);
	if (finishes)
		pause_at("after_finish");
}

static void
on_transaction_event(XactEvent event, void *argument)
{
	bool coordinates = strcmp(application_name, "coordinator") == 0 && TransactionIdIsValid(GetTopTransactionIdIfAny());

	if (next_utility == NULL)
	{
		next_utility = ProcessUtility_hook;
		ProcessUtility_hook = process_utility;
	}

	if (event == XACT_EVENT_PRE_PREPARE)
		pause_at("before_prepare");
	else if (event == XACT_EVENT_PREPARE)
		pause_at("after_prepare");
	else if (event == XACT_EVENT_PRE_COMMIT && coordinates)
		pause_at("before_decision");
	else if (event == XACT_EVENT_COMMIT && coordinates)
		pause_at("after_decision");
}

void
_PG_init(void)
{
	RegisterXactCallback(on_transaction_event, NULL);
}
