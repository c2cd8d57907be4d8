/*
 * bypass.c
 *	  Take a statement past the hooks of the layers that it does not concern.
 *
 * Each layer would find out for itself that it has nothing to do, but passing
 * through all of them takes a few percent of a read by key.
 */
#include "postgres.h"

#include "catalog/objectaccess.h"
#include "executor/executor.h"

#include "cluster/bypass.h"
#include "cluster/membership.h"
#include "common/compat.h"

typedef struct Hooks
{
	ExecutorStart_hook_type start;
	ExecutorRun_hook_type run;
	ExecutorFinish_hook_type finish;
	object_access_hook_type access;
} Hooks;

static Hooks past;
static Hooks through;

static Hooks
installed_hooks(void)
{
	return (Hooks){.start = ExecutorStart_hook ? ExecutorStart_hook : standard_ExecutorStart,
				   .run = ExecutorRun_hook ? ExecutorRun_hook : standard_ExecutorRun,
				   .finish = ExecutorFinish_hook ? ExecutorFinish_hook : standard_ExecutorFinish,
				   .access = object_access_hook};
}

static const Hooks *
executor_hooks(void)
{
	return tippy_is_standalone() ? &past : &through;
}

static void
start_executor(QueryDesc *query, int eflags)
{
	executor_hooks()->start(query, eflags);
}

static void
run_executor(QueryDesc *query, TIPPY_RUN_PARAMETERS)
{
	executor_hooks()->run(query, TIPPY_RUN_ARGUMENTS);
}

static void
finish_executor(QueryDesc *query)
{
	executor_hooks()->finish(query);
}

static void
on_object_access(ObjectAccessType access, Oid class, Oid object, int sub, void *argument)
{
	const Hooks *hooks = access == OAT_FUNCTION_EXECUTE || access == OAT_NAMESPACE_SEARCH ? &past : &through;

	if (hooks->access != NULL)
		hooks->access(access, class, object, sub, argument);
}

void
tippy_bypass_begin(void)
{
	past = installed_hooks();
}

void
tippy_bypass_end(void)
{
	through = installed_hooks();
	ExecutorStart_hook = start_executor;
	ExecutorRun_hook = run_executor;
	ExecutorFinish_hook = finish_executor;
	object_access_hook = on_object_access;
}
